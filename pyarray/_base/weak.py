"""Storing facts about objects without keeping the objects alive."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

V = TypeVar("V")


def weak_if_possible(
    obj: object, on_death: Callable[[Any], object] | None = None
) -> Callable[[], Any]:
    """Return a weak reference, or a strong one if the object allows no other, as with a list."""
    try:
        return weakref.ref(obj, on_death)
    except TypeError:
        return lambda: obj


def is_weak(obj: object) -> bool:
    return isinstance(weak_if_possible(obj), weakref.ref)


class Table(Generic[V]):
    """A weak mapping by identity. `WeakKeyDictionary` would compare arrays elementwise."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Callable[[], Any], V]] = {}

    def get(self, obj: object) -> V | None:
        entry = self._entries.get(id(obj))
        return entry[1] if entry and entry[0]() is obj else None

    def set(self, obj: object, value: V | None) -> None:
        """Store `value`, or with None forget the object."""
        self.change(obj, value)()

    def change(self, obj: object, value: V | None) -> Callable[[], object]:
        """Return a C function that does what `set` would, so that nothing can interrupt it."""
        if value is None:
            return partial(self._entries.pop, id(obj), None)
        return partial(self._entries.__setitem__, id(obj), self._entry(obj, value))

    def _entry(self, obj: object, value: V) -> tuple[Callable[[], Any], V]:
        # The dead reference is `pop`'s default. No Python code runs, so no Ctrl-C is lost in it.
        return weak_if_possible(obj, partial(self._entries.pop, id(obj))), value

    def get_all(self, objs: list[Any]) -> list[V | None]:
        known = self._entries
        if known.keys().isdisjoint(map(id, objs)):
            return [None] * len(objs)
        return [self.get(obj) if id(obj) in known else None for obj in objs]

    def items(self) -> list[tuple[Any, V]]:
        entries = self._entries.copy().values()
        return [(obj, value) for ref, value in entries if (obj := ref()) is not None]

    def clear(self) -> None:
        self._entries.clear()
