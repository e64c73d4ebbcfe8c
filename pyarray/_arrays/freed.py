"""Why an array has no data, and the error that says so."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import mlx.core as mx

from pyarray._base.errors import FreedArrayError
from pyarray._base.paths import root, spelled
from pyarray._base.privacy import unless_redacted
from pyarray._base.text import format_shape
from pyarray._holders.namer import holder_of
from pyarray._holders.pathfinder import type_name
from pyarray._probe import probe

from . import registry
from .dtypes import dtype_name


class Cause(NamedTuple):
    event: str
    remedy: str


causes: dict[int, Cause] = {}
"""Why each freed array has no data, by the array's id."""
classes: dict[type, type] = {}
"""Each class of freed arrays, and the class that its arrays had before."""

_UNKNOWN = Cause("was freed", "Give it new data with set().")


def is_freed(array: mx.array) -> bool:
    return type(array) in classes


def describe(array: mx.array) -> str:
    name = unless_redacted(registry.names.get(array), None)
    label = repr(name) if name else "an unnamed array"
    return f"{label} ({dtype_name(array.dtype)}, {format_shape(array.shape)})"


def fate(array: mx.array) -> str:
    return f"{describe(array)} {causes.get(id(array), _UNKNOWN).event}"


def error(array: mx.array, lead: str = "") -> FreedArrayError:
    tracked = [
        (root(name or type_name(obj)), obj) for obj, name in registry.tracked_holders.items()
    ]
    holder = holder_of(array, tracked)
    held = f" It is held by {spelled(holder)}." if holder else ""
    return FreedArrayError(f"{lead}{fate(array)}.{held}\n{causes.get(id(array), _UNKNOWN).remedy}")


def refuse_freed(values: Iterable[Any]) -> None:
    """Raise if any array in these trees is freed."""
    probe.refuse_freed(list(values))
