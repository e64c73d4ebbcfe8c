"""Wrapping MLX's functions and methods so that their results are tracked."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import mlx.core as mx
from mlx.utils import tree_flatten

from pyarray._probe import probe

from . import dependents, freed
from .array import Array, named

__all__ = ["Array", "evaluate", "freed_class"]

_plain = mx.array


def _refuse(array: mx.array, *args: Any, **kwargs: Any) -> NoReturn:
    raise freed.error(array)


probe.set_up_tracking(array=Array, freed_classes=freed.classes, refuse=_refuse)

_eval = probe.Function(mx.eval)


def evaluate(tree: object) -> None:
    """Evaluate as `mx.eval` does, but raise `FreedArrayError` for a freed array.

    MLX refuses a float64 array in the same call as work for a GPU, so those go first.
    """
    leaves: Any = tree_flatten(tree)
    arrays = [leaf for _, leaf in leaves if isinstance(leaf, _plain)]
    if doubles := [array for array in arrays if array.dtype == mx.float64]:
        _eval(doubles)
    _eval([array for array in arrays if array.dtype != mx.float64])


class _At:
    """What `array.at` and `array.at[index]` return."""

    def __init__(self, at: Any) -> None:
        self._at = at

    def __getitem__(self, index: Any) -> "_At":
        freed.refuse_freed([index])
        return _At(self._at[index])

    def __getattr__(self, name: str) -> Any:
        return probe.Function(getattr(object.__getattribute__(self, "_at"), name))


def _iterate(self: Array) -> Iterator[Array]:
    return map(functools.partial(named, name=None), _plain.__iter__(self))


def _reflected(raw: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: raw(other, self) if isinstance(other, _plain) else NotImplemented


def _derive() -> dict[str, Any]:
    """Return `Array`'s version of each of MLX's methods and properties that gives or needs data."""
    members: dict[str, Any] = {}
    raw = vars(_plain)
    for name, member in raw.items():
        if name in vars(Array) or name in _NO_DATA or name in _BUFFER_PROTOCOL:
            continue
        if isinstance(member, property):
            members[name] = property(probe.Method(member.__get__), doc=member.__doc__)
        elif callable(member):
            members[name] = probe.Method(member)
            # With a plain array on the left, Python asks the subclass on the right first.
            reflected = f"__r{name[2:]}"
            if f"__i{name[2:]}" in raw and reflected not in raw:
                members[reflected] = probe.Method(_reflected(member))
    members["at"] = property(lambda self: _At(raw["at"].__get__(self)), doc=raw["at"].__doc__)
    members["__iter__"] = _iterate
    return members


_NO_DATA = {"shape", "dtype", "size", "ndim", "itemsize", "nbytes", "__len__", "__setstate__"}
_BUFFER_PROTOCOL = {"__buffer__", "__release_buffer__"}  # The probe stands in that one itself.
_members = _derive()
for _name, _member in _members.items():
    setattr(Array, _name, _member)


@functools.cache
def freed_class(cls: type) -> type:
    """Return the class that an array of `cls` has while it is freed. Its methods all raise."""

    def forget(self: Array, causes: dict[int, Any] = freed.causes) -> None:
        causes.pop(id(self), None)

    dependents.guard()
    base = Array if cls is _plain else cls
    members: dict[str, Any] = {
        name: property(_refuse) if isinstance(member, property) else _refuse
        for name, member in _members.items()
    }
    members |= {
        "__buffer__": _refuse,
        "__slots__": (),
        "__hash__": base.__hash__,
        "__del__": forget,
    }
    made: type = type(base)(base.__name__, (base,), members | {"__module__": base.__module__})
    freed.classes[made] = cls
    return made
