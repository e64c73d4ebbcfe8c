"""Why an array has no data, and the error that says so."""

import re
import sys
from collections.abc import Iterable
from itertools import islice
from typing import Any, NamedTuple

import mlx.core as mx

from pyarray._base.errors import FreedArrayError
from pyarray._base.notebook import is_history
from pyarray._base.text import dtype_name, format_shape
from pyarray._cpython import heap
from pyarray._cpython.frames import package_of, stack, variables
from pyarray._holders.paths import Paths, spelled, type_name
from pyarray._holders.walk import Walk, arrays_under

from . import graph, placeholder, registry


class Cause(NamedTuple):
    event: str
    remedy: str


causes: dict[int, Cause] = {}
"""By id, for the arrays whose class is in `classes`."""
classes: dict[type, type] = {}
"""Each class of freed arrays, and the class that its arrays had before."""

_UNKNOWN = Cause("was freed", "Give it new data with set().")
_MAX_SEARCH = 100_000


def is_freed(array: mx.array) -> bool:
    return type(array) in classes


def describe(array: mx.array) -> str:
    name = registry.names.get(array)
    label = repr(name) if name else "an unnamed array"
    return f"{label} ({dtype_name(array.dtype)}, {format_shape(array.shape)})"


def fate(array: mx.array) -> str:
    return f"{describe(array)} {causes.get(id(array), _UNKNOWN).event}"


def error(array: mx.array, lead: str = "") -> FreedArrayError:
    holder = _holder(array)
    held = f" It is held by {holder}." if holder else ""
    return FreedArrayError(f"{lead}{fate(array)}.{held}\n{causes.get(id(array), _UNKNOWN).remedy}")


def _holder(array: mx.array) -> str | None:
    """The shortest way to the array through some holder, or else a variable that names it."""
    roots = [(name or type_name(obj), obj) for obj, name in registry.tracked_holders.items()]
    for frame in stack(sys._getframe(1)):
        if package_of(frame) not in ("pyarray", "IPython", "ipykernel"):
            names = [name for name in frame.f_code.co_names if name in frame.f_globals]
            found = {name: frame.f_globals[name] for name in names}
            found.update((k, v) for k, v in variables(frame).items() if not is_history(k))
            roots += [(type_name(v) if k == "self" else k, v) for k, v in found.items()]
    roots = [(name, obj) for name, obj in roots if str(name).isidentifier() or "." in str(name)]
    walk = Walk()
    paths = Paths(walk)
    for name, root in roots:
        if root is not array:
            paths.name_root(root, name)
    reached = walk.visit(root for _, root in roots if root is not array)
    if any(obj is array for obj in islice(reached, _MAX_SEARCH)):
        return spelled(paths.to(array))
    return next((name for name, root in roots if root is array), None)


def refuse_freed(values: Iterable[Any]) -> None:
    """Raise if any array in these trees is freed."""
    for value in values:
        cls = type(value)
        if cls in classes:
            raise error(value)
        if cls is list or cls is tuple:
            refuse_freed(value)
        elif cls is dict:
            refuse_freed(value.values())


def explain(failure: Exception, arguments: object, *, opaque: bool = False) -> None:
    """Raise our error if MLX's `failure` is about a freed array that `arguments` depend on.

    An opaque call runs a user's function, which may use arrays that are not among its arguments.
    """
    message = str(failure)
    if isinstance(failure, FreedArrayError) or not classes or not re.search("eval|Stream", message):
        return
    arrays = arrays_under([arguments])
    suspects = [array for cls in list(classes) for array in heap.instances(cls)]
    lead = "This result cannot be computed: "
    inputs = _inputs_among(suspects, arrays)
    if inputs:
        raise error(inputs[0], lead) from failure
    if inputs is not None and _inputs_among(list(placeholder.made.values()), arrays):
        raise FreedArrayError(
            f"{lead}it depends on an array that was freed and has since been dropped.\n"
            "Pin that array, or compute with it before it is freed."
        ) from failure
    lacks_data = "without a primitive" in message or "on evaled arrays" in message
    if (inputs is None or opaque) and suspects and lacks_data:
        order = {key: i for i, key in enumerate(causes.copy())}
        last = max(suspects, key=lambda array: order.get(id(array), -1))
        raise error(last, f"{lead}it seems to need a freed array. Most recently, ") from failure


def _inputs_among(suspects: list[Any], arrays: list[mx.array]) -> list[Any] | None:
    named = {f"_{i}": suspect for i, suspect in enumerate(suspects)}
    text = graph.Reader().export(arrays, named)
    if text is None:
        return None
    direct = [array for array in arrays if is_freed(array)]
    return direct + [suspects[int(i)] for i in re.findall(r'^"_(\d+)" ->', text, re.MULTILINE)]
