"""Every live MLX array in the process, with no search for who holds it."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import compress, count, repeat
from operator import attrgetter, is_, ne
from typing import Any, NamedTuple, TypeVar

import mlx.core as mx

from pyarray._arrays import freed
from pyarray._arrays.array import Array
from pyarray._arrays.graph import buffer_size
from pyarray._arrays.placeholder import Placeholder
from pyarray._base.errors import BadValueError
from pyarray._base.records import Record
from pyarray._cpython import collector
from pyarray._cpython.locking import lock
from pyarray._lifetime import pins
from pyarray._lifetime.sweep import records
from pyarray._native import probe
from pyarray._native.model import loader
from pyarray._native.probe import is_array

from .buffers import Buffers, buffers_of
from .ledger import Memory


@dataclass(slots=True)
class ArrayRecord(Record):
    name: str | None
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    buffer_bytes: int
    pins: int
    pinned_by: tuple[str, ...]
    pending: bool
    shared: bool
    tracked: bool


R = TypeVar("R", bound=ArrayRecord)


def is_live(obj: object) -> bool:
    return is_array(obj) and type(obj) is not Placeholder and type(obj) not in freed.classes


def everything() -> list[mx.array]:
    gone = {Placeholder, *freed.classes}
    return [array for array in probe.instances(mx.array) if type(array) not in gone]


def columns(arrays: list[mx.array], buffers: Buffers) -> list[Iterable[Any]]:
    """The values of each field of `ArrayRecord`."""
    holders = {key: tuple(labels) for key, labels in pins.holders_by_array().items()}
    shared = [False] * len(arrays)
    for index in compress(count(), map(ne, buffers.owners, count())):
        shared[index] = shared[buffers.owners[index]] = True
    described = records(arrays, loader.load_for(len(arrays)))
    return [
        *(map(attrgetter(field), described) for field in ("name", "dtype", "shape", "nbytes")),
        [size or 0 for size in buffers.sizes],
        _by_id(pins.counts(), arrays, 0),
        _by_id(holders, arrays, ()),
        map(is_, buffers.sizes, repeat(None)),
        shared,
        list(map(issubclass, map(type, arrays), repeat(Array))),
    ]


def _by_id(facts: dict[int, Any], arrays: list[mx.array], default: object) -> list[Any]:
    return [facts.get(id(array), default) for array in arrays] if facts else [default] * len(arrays)


def totals_of(arrays: int, held: int, *, garbage_bytes: int = 0, host_bytes: int = 0) -> Memory:
    active, cache, peak = mx.get_active_memory(), mx.get_cache_memory(), mx.get_peak_memory()
    parts = held - garbage_bytes, garbage_bytes, max(0, active - held)
    return Memory(arrays, *parts, active, cache, peak, probe.process_bytes(), host_bytes)


def totals() -> Memory:
    """With no search for holders, so garbage counts as reachable."""
    with lock, collector.paused():
        arrays = everything()
        evaluated = [array for array in arrays if buffer_size(array) is not None]
        return totals_of(len(arrays), mx.get_array_buffer_size(evaluated))


class Census(NamedTuple):
    records: list[ArrayRecord]
    totals: Memory
    arrays: list[weakref.ref[mx.array]]
    """One for each record."""


def census() -> Census:
    """It waits for nothing."""
    with lock, collector.paused():
        arrays = everything()
        buffers = buffers_of(arrays)
        memory = totals_of(len(arrays), sum(buffers.owned))
        found = list(map(ArrayRecord, *columns(arrays, buffers)))
        references = list(map(weakref.ref, arrays))
    return Census(found, memory, references)


def largest(found: list[R], limit: int | None, min_bytes: int) -> list[R]:
    for name, value in (("limit", 0 if limit is None else limit), ("min_bytes", min_bytes)):
        if not hasattr(value, "__index__") or value < 0:
            raise BadValueError(f"{name} must be a whole number, 0 or more, not {value!r}.")
    chosen = [record for record in found if record.buffer_bytes >= min_bytes]
    for key in ("nbytes", "buffer_bytes"):
        chosen.sort(key=attrgetter(key), reverse=True)
    return chosen[:limit]
