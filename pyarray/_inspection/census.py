"""Every live MLX array in the process, with no search for who holds it."""

import weakref
from collections.abc import Iterable
from itertools import compress, count, repeat
from operator import attrgetter, is_, ne
from typing import Any, NamedTuple

import mlx.core as mx

from pyarray._arrays.array import Array
from pyarray._arrays.buffers import Buffers, buffers_of
from pyarray._arrays.graph import buffer_size
from pyarray._arrays.live import everything
from pyarray._cpython import collector
from pyarray._cpython.locking import lock
from pyarray._lifetime import pins
from pyarray._lifetime.result import records
from pyarray._model import loader
from pyarray._probe import probe
from pyarray._records.array import ArrayRecord
from pyarray._records.sample import Memory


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
