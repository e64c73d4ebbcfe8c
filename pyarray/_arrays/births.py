"""Which plain arrays were made since a scope began.

The collector lists its youngest objects in order of birth, so an array is newer than the mark
before it. A collection empties that list: while any mark is open, a callback reads it first.
"""

import gc
import itertools

import mlx.core as mx

from pyarray._base.weak import Table
from pyarray._cpython.heap import collected, of_type
from pyarray._cpython.locking import lock


class Mark(int):
    """A moment, as an object that the collector lists."""


_clock = itertools.count(1)
_open: dict[int, Mark] = {}
_after_collection: list[Mark] = []
_epochs: Table[int] = Table()


def open_mark(owner: object) -> int:
    with lock:
        if _on_collection not in gc.callbacks:
            gc.callbacks.append(_on_collection)
        _open[id(owner)] = mark = Mark(next(_clock))
    return int(mark)


def close_mark(owner: object) -> None:
    with lock:
        _open.pop(id(owner), None)
        if not _open and _on_collection in gc.callbacks:
            _after_collection.clear()
            _epochs.clear()
            gc.callbacks.remove(_on_collection)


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
