"""Refusing to evaluate or export what depends on a freed array, with an error that names it."""

import functools
import re
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from pyarray._base.errors import FreedArrayError, PyArrayError
from pyarray._cpython.collector import referents
from pyarray._holders.walk import used_by
from pyarray._probe import probe

from . import freed, graph, placeholder

_CANNOT_COMPUTE, _CANNOT_EXPORT = "This result cannot be computed: ", "This cannot be exported: "


@functools.cache
def guard() -> None:
    """Hook MLX's evaluating and exporting functions. Call this before any array is freed."""
    probe.install_hooks()
    probe.guard_freed_arrays(explain=_explain, check_export=_check_export)


def _refuse(arrays: list[mx.array], lead: str) -> bool:
    """Raise if the arrays depend on a freed one. Return False if their graphs cannot be read."""
    probe.refuse_freed(arrays)
    if not (nothings := graph.inputs_among(list(placeholder.made.values()), arrays)):
        return nothings is not None
    candidates = probe.instances(*freed.classes)
    if inputs := graph.inputs_among(candidates, arrays):
        raise freed.error(inputs[0], lead)
    lead += "it depends on an array that was freed, and has since been dropped or compiled in."
    if alike := [array for array in candidates if array.dtype == nothings[0].dtype]:
        raise freed.error(_latest(alike), f"{lead} Most recently, ")
    raise FreedArrayError(f"{lead}\nPin that array, or compute with it before it is freed.")


def _latest(arrays: list[mx.array]) -> mx.array:
    order = {key: i for i, key in enumerate(freed.causes.copy())}
    return max(arrays, key=lambda array: order.get(id(array), -1))


def _explain(failure: Exception, arguments: list[Any], is_opaque: bool) -> None:
    """Raise our error if MLX's `failure` is about a freed array that `arguments` depend on.

    An opaque call runs the function that is its first argument, which may use any array.
    """
    if isinstance(failure, PyArrayError):
        return
    lacks_data = re.search("without a primitive|on evaled arrays", str(failure))
    # Inside a transform, MLX takes a freed array for one of the transform's own stand-ins.
    if not lacks_data and "function transformations" not in str(failure):
        return
    held = used_by(arguments.pop(0)) if is_opaque else []
    is_read = _refuse(probe.arrays_under([arguments]), _CANNOT_COMPUTE)
    if not lacks_data or (is_read and not is_opaque):
        return
    if candidates := list(filter(freed.is_freed, held)) or probe.instances(*freed.classes):
        lead = f"{_CANNOT_COMPUTE}it seems to need a freed array. Most recently, "
        raise freed.error(_latest(candidates), lead) from failure


class _Checked:
    """Wraps a function that is being exported, and raises if its results need a freed array."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        results = self._function(*args, **kwargs)
        if not _refuse(probe.arrays_under([results]), _CANNOT_EXPORT):
            _refuse(used_by(self._function), _CANNOT_EXPORT)
        return results


def _check_export(exported: Any) -> object:
    if type(exported) is not mx.FunctionExporter:
        return _Checked(exported) if callable(exported) else exported
    # One from before the first free has its function already, so that is judged by what it holds.
    if type(function := referents(exported)[-1]) is not _Checked:
        _refuse(used_by(function), _CANNOT_EXPORT)
    return exported
