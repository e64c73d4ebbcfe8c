"""Wrapping MLX's functions and methods so that their results are tracked."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from weakref import ref

import mlx.core as mx

from pyarray._holders.walk import arrays_under

from . import freed, registry
from .array import Array, adopt, adopt_existing, named
from .registry import BATCH, local

_plain = mx.array
_NONE = object()
_COMPARISONS = {"__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"}
_FUNCTIONS = (type(mx.exp), type(mx.grad(mx.exp)))


def _adopt_results(results: Any) -> None:
    """Track the arrays in a container that a call returned."""
    values = results.values() if isinstance(results, dict) else results
    for references, value in zip(list(map(sys.getrefcount, values)), values, strict=True):
        if references > 2:  # Not new: a function can pass on what it was given.
            if isinstance(value, mx.array | list | tuple | dict):
                adopt_existing(arrays_under([value]))
        elif type(value) is _plain:
            adopt(value, registry.current())
        elif isinstance(value, list | tuple | dict):
            _adopt_results(value)


def tracking(function: Callable[..., Any], *, opaque: bool = False) -> Callable[..., Any]:
    """Wrap an MLX function: freed arguments raise, and arrays in the result are tracked.

    An opaque function runs a user's, so what it returns need not be new.
    """
    causes, quick = freed.causes, None if opaque else Array
    containers = () if function is _plain.tolist else (list, tuple, dict)

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if causes:
            freed.refuse_freed((args, kwargs))
        return [function(*args, **kwargs)] if opaque else function(*args, **kwargs)

    # Named arguments spare the commonest calls a tuple. As references outside of one, they also
    # tell another thread's sweep that the arrays are in use.
    @functools.wraps(function, updated=())
    def tracked(a: Any = _NONE, b: Any = _NONE, /, *rest: Any, **kwargs: Any) -> Any:
        try:
            if type(a) is not quick or rest or kwargs:
                result = call(() if a is _NONE else (a,) if b is _NONE else (a, b, *rest), kwargs)
            elif b is _NONE:
                result = function(a)
            else:
                result = function(a, b) if type(b) is quick else call((a, b), kwargs)
        except (RuntimeError, ValueError) as error:
            freed.explain(error, (a, b, rest, kwargs), opaque=opaque)
            raise
        if type(result) is _plain:
            result.__class__ = Array
            refs = local.refs or registry.current().refs
            refs.append(ref(result))
            if not len(refs) % BATCH:
                registry.current().tidy()
            return result
        if isinstance(result, containers):
            _adopt_results(result)
        if opaque:
            result = result[0]
        return Function(tracking(result, opaque=True)) if type(result) in _FUNCTIONS else result

    return tracked


evaluate = tracking(mx.eval)
"""`mx.eval`, with our error for a freed array."""


class Function(staticmethod):  # type: ignore[type-arg]
    """Like MLX's functions, this does not become a method when it is stored on a class."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__func__.__wrapped__, name)  # type: ignore[attr-defined]

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return repr(self.__func__.__wrapped__)  # type: ignore[attr-defined]


def _operator(raw: Callable[..., Any]) -> Callable[..., Any]:
    """`tracking` for the hot path. Python itself gives a freed right operand the first try."""

    @functools.wraps(raw)
    def operate(self: Array, other: Any) -> Any:
        result = raw(self, other)
        if type(result) is _plain:
            result.__class__ = Array
            refs = local.refs or registry.current().refs
            refs.append(ref(result))
            if not len(refs) % BATCH:
                registry.current().tidy()
        return result

    return operate


class _At:
    """What `array.at` and `array.at[index]` return."""

    def __init__(self, at: Any) -> None:
        self._at = at

    def __getitem__(self, index: Any) -> "_At":
        freed.refuse_freed([index])
        return _At(self._at[index])

    def __getattr__(self, name: str) -> Any:
        return tracking(getattr(object.__getattribute__(self, "_at"), name))


def _iterate(self: Array) -> Iterator[Array]:
    return map(functools.partial(named, name=None), _plain.__iter__(self))


def _reflected(raw: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: raw(other, self) if isinstance(other, _plain) else NotImplemented


def _derive() -> dict[str, Any]:
    """`Array`'s version of each of MLX's methods and properties that can yield or need data."""
    members: dict[str, Any] = {}
    raw = vars(_plain)
    for name, member in raw.items():
        if name in vars(Array) or name in _NO_DATA:
            continue
        if isinstance(member, property):
            members[name] = property(tracking(member.__get__), doc=member.__doc__)
        elif f"__i{name[2:]}" in raw and name != "__div__":
            reflected = f"__r{name[2:]}"
            members[name] = _operator(member)
            members[reflected] = _operator(raw.get(reflected) or _reflected(member))
        elif name in _COMPARISONS:
            members[name] = _operator(member)
        elif callable(member) and name not in members:
            members[name] = tracking(member)
    members["at"] = property(lambda self: _At(raw["at"].__get__(self)), doc=raw["at"].__doc__)
    members["__iter__"] = _iterate
    return members


_NO_DATA = {"shape", "dtype", "size", "ndim", "itemsize", "nbytes", "__len__", "__setstate__"}
_members = _derive()
for _name, _member in _members.items():
    setattr(Array, _name, _member)


@functools.cache
def freed_class(cls: type) -> type:
    """The class that an array of `cls` has while it has no data, so live ones need no check."""

    def refuse(self: Array, *args: Any, **kwargs: Any) -> None:
        raise freed.error(self)

    def forget(self: Array, causes: dict[int, Any] = freed.causes) -> None:
        causes.pop(id(self), None)

    base = Array if cls is _plain else cls
    members: dict[str, Any] = {
        name: property(refuse) if isinstance(member, property) else refuse
        for name, member in _members.items()
    }
    members |= {"__slots__": (), "__hash__": base.__hash__, "__del__": forget}
    made: type = type(base)(base.__name__, (base,), members | {"__module__": base.__module__})
    freed.classes[made] = cls
    return made
