"""What an object holds. No user code runs here: no property, `__getattr__` or `__eq__`."""

import gc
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
    ModuleType,
)
from typing import Any

import mlx.core as mx
import numpy as np

from pyarray._cpython.frames import variables

# Types are looked up by id, since hashing one would run its metaclass.
_ATOMS = {id(cls) for cls in (str, bytes, int, float, complex, bool, type(None), CodeType)}
_RESUMABLE = {id(GeneratorType): "gi", id(CoroutineType): "cr", id(AsyncGeneratorType): "ag"}
_SPECIAL = (type, ModuleType, np.ndarray, GeneratorType, CoroutineType, AsyncGeneratorType)


def is_array(obj: object) -> bool:
    return issubclass(type(obj), mx.array)


def frame_of(obj: object) -> FrameType | None:
    """The frame of a generator or coroutine."""
    prefix = _RESUMABLE.get(id(type(obj)))
    return getattr(obj, f"{prefix}_frame") if prefix else None


def running_flag(obj: object) -> str:
    """The name of the attribute that says whether a generator or coroutine is running."""
    prefix = _RESUMABLE.get(id(type(obj)))
    return f"{prefix}_running" if prefix else ""


def is_running(obj: object) -> bool:
    frame = frame_of(obj)
    return frame is not None and frame.f_back is not None


def is_globals(obj: Any) -> bool:
    return type(obj) is dict and ("__builtins__" in obj or "__spec__" in obj)


def referents(obj: Any) -> list[Any]:
    """What the collector sees under `obj`, and what NumPy and running generators hide from it."""
    found = gc.get_referents(obj)
    if issubclass(type(obj), np.ndarray):
        found.append(vars(np.ndarray)["base"].__get__(obj))
        if vars(np.ndarray)["dtype"].__get__(obj).hasobject:
            found.append(np.ndarray.tolist(obj))
    elif is_running(obj) and (frame := frame_of(obj)):
        found += variables(frame).values()
    return found


def held_by(obj: Any) -> list[Any]:
    """What `obj` holds as a holder: nothing through modules, classes or globals."""
    cls = type(obj)
    if issubclass(cls, _SPECIAL):
        return [] if issubclass(cls, (type, ModuleType)) else referents(obj)
    return [] if cls is dict and is_globals(obj) else gc.get_referents(obj)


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


def levels(roots: Iterable[Any]) -> Iterator[dict[int, Any]]:
    """What the roots reach, by id, nearest first: a quicker `Walk` that keeps no paths."""
    seen: dict[int, Any] = {}
    found, skipped = roots, set(_ATOMS)
    while level := {id(o): o for o in found if id(type(o)) not in skipped and id(o) not in seen}:
        seen |= level
        yield level
        kinds = {id(cls): cls for cls in map(type, level.values())}
        skipped.update(key for key, cls in kinds.items() if issubclass(cls, type | ModuleType))
        odd = {key for key, cls in kinds.items() if issubclass(cls, _SPECIAL)}
        usual, found = [], []
        for obj in level.values():
            if id(cls := type(obj)) in odd:
                found += held_by(obj)
            elif cls is not dict or ("__builtins__" not in obj and "__spec__" not in obj):
                usual.append(obj)
        found += gc.get_referents(*usual)


def arrays_under(objs: Iterable[object]) -> list[mx.array]:
    return [o for level in levels(objs) for o in level.values() if issubclass(type(o), mx.array)]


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
