"""Checking what a caller passes as a holder."""

import weakref
from collections.abc import Iterable
from contextvars import ContextVar
from types import ModuleType

from pyarray._base.errors import BadTypeError
from pyarray._probe.probe import is_globals

from .pathfinder import type_name
from .walk import is_numpy

_HOPELESS = (str, bytes, int, float, complex, type, ModuleType)
# These lead to an object without holding it.
_SIGNPOSTS: tuple[type, ...] = (
    ContextVar,
    weakref.ref,
    weakref.WeakSet,
    weakref.WeakValueDictionary,
    *weakref.ProxyTypes,
)


def holders_only(objs: Iterable[object], verb: str) -> list[object]:
    """Return the objects other than None. Raise for one that cannot hold an array."""
    found = [obj for obj in objs if obj is not None]
    for obj in found:
        # Not `issubclass`, which would hash the class for an abstract base.
        if any(type.__subclasscheck__(kind, type(obj)) for kind in _SIGNPOSTS):
            raise BadTypeError(
                f"Cannot {verb} a {type_name(obj)}: it leads to an object without holding it. Pass "
                "that object itself, or a dict or list that the arrays are put in."
            )
        if issubclass(type(obj), _HOPELESS) or is_numpy(obj, "generic") or is_globals(obj):
            kind = "module's globals" if is_globals(obj) else type_name(obj)
            raise BadTypeError(
                f"Cannot {verb} a {kind}: no array is reached through it. Pass an MLX array, or "
                "what holds one, such as a model, a list or a dict."
            )
    return found
