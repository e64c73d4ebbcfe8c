"""What an object holds. No user code runs here: no property, `__getattr__` or `__eq__`."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from types import (
    AsyncGeneratorType,
    CodeType,
    CoroutineType,
    FrameType,
    FunctionType,
    GeneratorType,
)
from typing import Any

from pyarray._probe.probe import held_by, is_array

# Types are looked up by id, since hashing one would run its metaclass.
_ATOMS = {id(cls) for cls in (str, bytes, int, float, complex, bool, type(None), CodeType)}
_RESUMABLE = {id(GeneratorType): "gi", id(CoroutineType): "cr", id(AsyncGeneratorType): "ag"}


def known_class(module: str, name: str) -> Any:
    """Return a class for `issubclass` if the program has imported it. This imports nothing."""
    return getattr(sys.modules.get(module), name, ())


def is_numpy(obj: object, kind: str = "ndarray") -> bool:
    return issubclass(type(obj), known_class("numpy", kind))


def frame_of(obj: object) -> FrameType | None:
    """The frame of a generator or coroutine."""
    prefix = _RESUMABLE.get(id(type(obj)))
    return getattr(obj, f"{prefix}_frame") if prefix else None


def namespaces_of(cls: type) -> list[dict[str, Any]]:
    """The members of the class and of each of its bases."""
    return [vars(type)["__dict__"].__get__(base) for base in vars(type)["__mro__"].__get__(cls)]


class Walk:
    """A breadth-first walk that visits each object once and remembers how it got there."""

    def __init__(self, expand: Callable[[Any], Iterable[Any]] = held_by) -> None:
        self.parents: dict[int, object] = {}
        self._expand = expand
        self._visited: list[list[Any]] = []  # Keeps the ids in `parents` from being reused.

    def visit(self, roots: Iterable[Any], parent: object = None) -> Iterator[Any]:
        """Yield what `roots` reach and no earlier visit did, nearest first."""
        parents, expand = self.parents, self._expand
        queue = list({id(root): root for root in roots if id(root) not in parents}.values())
        parents.update(dict.fromkeys(map(id, queue), parent))
        self._visited.append(queue)
        for obj in queue:
            yield obj
            for child in expand(obj):
                if id(type(child)) not in _ATOMS and id(child) not in parents:
                    parents[id(child)] = obj
                    queue.append(child)

    def visited(self) -> list[Any]:
        return [obj for queue in self._visited for obj in queue]


def named_by(code: CodeType, namespace: dict[str, Any]) -> list[Any]:
    """The globals and modules that the code mentions."""
    found = [namespace.get(name, sys.modules.get(name)) for name in code.co_names]
    for constant in code.co_consts:
        if type(constant) is CodeType:
            found += named_by(constant, namespace)
    return found


def used_by(function: object) -> list[Any]:
    """The arrays that a callable holds, or names as globals."""

    def expand(obj: Any) -> list[Any]:
        if type(obj) is FunctionType:
            return held_by(obj) + named_by(obj.__code__, obj.__globals__)
        return held_by(obj)

    call = inspect.getattr_static(type(function), "__call__", None)
    return list(filter(is_array, Walk(expand).visit([function, call])))
