"""Which plain arrays were made since a scope began.

The collector lists its youngest objects in order of birth, so an array is newer than the mark
before it. A collection empties that list: while any mark is open, a callback reads it first.
"""

import gc
import itertools

import mlx.core as mx

from .heap import collected, of_type
from .registry import lock
from .table import Table


class Mark(int):
    """A moment, as an object that the collector lists."""


_clock = itertools.count(1)
_open: set[Mark] = set()
_after_collection: list[Mark] = []
_epochs: Table[int] = Table()


def open_mark() -> Mark:
    with lock:
        if _on_collection not in gc.callbacks:
            gc.callbacks.append(_on_collection)
        _open.add(mark := Mark(next(_clock)))
    return mark


def close_mark(mark: Mark) -> None:
    with lock:
        _open.discard(mark)
        if not _open and _on_collection in gc.callbacks:
            gc.callbacks.remove(_on_collection)
            _after_collection.clear()
            _epochs.clear()


def epochs() -> Table[int]:
    """For each plain array made under an open mark, the last mark before it."""
    epoch = 0
    for obj in of_type(collected(0), Mark, mx.array) if _open else ():
        if type(obj) is Mark:
            epoch = int(obj)
        elif epoch and not _epochs.get(obj):
            _epochs.set(obj, epoch)
    return _epochs


def since(mark: int) -> list[mx.array]:
    return [array for array, epoch in epochs().items() if epoch >= mark]


def _on_collection(phase: str, info: dict[str, int]) -> None:
    if phase == "start":
        epochs()
    else:
        _after_collection[:] = [Mark(next(_clock))]
