"""Why an array has no data, and the error that says so."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import mlx.core as mx

from pyarray._base.errors import FreedArrayError
from pyarray._base.text import dtype_name, format_shape
from pyarray._holders.blame import holder_of
from pyarray._holders.paths import type_name
from pyarray._native import probe

from . import graph, placeholder, registry


class Cause(NamedTuple):
    event: str
    remedy: str


causes: dict[int, Cause] = {}
"""By id, for the arrays whose class is in `classes`."""
classes: dict[type, type] = {}
"""Each class of freed arrays, and the class that its arrays had before."""

_UNKNOWN = Cause("was freed", "Give it new data with set().")


def is_freed(array: mx.array) -> bool:
    return type(array) in classes


def describe(array: mx.array) -> str:
    name = registry.names.get(array)
    label = repr(name) if name else "an unnamed array"
    return f"{label} ({dtype_name(array.dtype)}, {format_shape(array.shape)})"


def fate(array: mx.array) -> str:
    return f"{describe(array)} {causes.get(id(array), _UNKNOWN).event}"


def error(array: mx.array, lead: str = "") -> FreedArrayError:
    tracked = [(name or type_name(obj), obj) for obj, name in registry.tracked_holders.items()]
    holder = holder_of(array, tracked)
    held = f" It is held by {holder}." if holder else ""
    return FreedArrayError(f"{lead}{fate(array)}.{held}\n{causes.get(id(array), _UNKNOWN).remedy}")


def refuse_freed(values: Iterable[Any]) -> None:
    """Raise if any array in these trees is freed."""
    probe.refuse_freed(list(values))


def explain(failure: Exception, arguments: object, *, opaque: bool = False) -> None:
    """Raise our error if MLX's `failure` is about a freed array that `arguments` depend on.

    An opaque call runs a user's function, which may use arrays that are not among its arguments.
    """
    message = str(failure)
    if isinstance(failure, FreedArrayError) or not classes or not re.search("eval|Stream", message):
        return
    arrays = probe.arrays_under([arguments])
    suspects = probe.instances(*classes)
    lead = "This result cannot be computed: "
    inputs = graph.inputs_among(suspects, arrays)
    if inputs:
        raise error(inputs[0], lead) from failure
    if inputs is not None and graph.inputs_among(list(placeholder.made.values()), arrays):
        raise FreedArrayError(
            f"{lead}it depends on an array that was freed and has since been dropped.\n"
            "Pin that array, or compute with it before it is freed."
        ) from failure
    lacks_data = "without a primitive" in message or "on evaled arrays" in message
    if (inputs is None or opaque) and suspects and lacks_data:
        order = {key: i for i, key in enumerate(causes.copy())}
        last = max(suspects, key=lambda array: order.get(id(array), -1))
        raise error(last, f"{lead}it seems to need a freed array. Most recently, ") from failure
