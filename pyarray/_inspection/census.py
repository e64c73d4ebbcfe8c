"""Every live MLX array in the process, with no search for who holds it."""

import weakref
from collections.abc import Iterable, Sequence
from itertools import compress, count, repeat
from operator import attrgetter, is_, ne
from typing import Any, NamedTuple

import mlx.core as mx

from pyarray._arrays.array import Array
from pyarray._arrays.buffers import Buffers, buffers_of
from pyarray._arrays.live import everything
from pyarray._cpython import collector
from pyarray._cpython.locking import lock
from pyarray._lifetime import pins
from pyarray._lifetime.result import records
from pyarray._probe import probe
from pyarray._records.array import ArrayRecord
from pyarray._records.sample import Memory, Row


class Census(NamedTuple):
    """Some live arrays with their buffers. Drop it before the lock is released."""

    arrays: list[mx.array]
    buffers: Buffers

    def totals(
        self, *, carried: Sequence[Row] = (), garbage_bytes: int = 0, host_bytes: int = 0
    ) -> Memory:
        """Return MLX's counters, split by what holds the memory.

        `carried` has the rows of any other live arrays. Unless `garbage_bytes` is known, garbage
        counts as reachable.
        """
        arrays = len(self.arrays) + sum(row.arrays for row in carried)
        held = sum(self.buffers.owned) + sum(row.buffer_bytes for row in carried)
        active, cache, peak = mx.get_active_memory(), mx.get_cache_memory(), mx.get_peak_memory()
        parts = held - garbage_bytes, garbage_bytes, max(0, active - held)
        return Memory(arrays, *parts, active, cache, peak, probe.process_bytes(), host_bytes)

    def columns(self) -> list[Iterable[Any]]:
        """Return the values of each field of `ArrayRecord`, with one for each array."""
        arrays, buffers = self
        holders = {key: tuple(labels) for key, labels in pins.holders_by_array().items()}
        shared = [False] * len(arrays)
        for index in compress(count(), map(ne, buffers.owners, count())):
            shared[index] = shared[buffers.owners[index]] = True
        described = records(arrays)
        return [
            *(map(attrgetter(field), described) for field in ("name", "dtype", "shape", "nbytes")),
            [size or 0 for size in buffers.sizes],
            _by_id(pins.counts(), arrays, 0),
            _by_id(holders, arrays, ()),
            map(is_, buffers.sizes, repeat(None)),
            shared,
            list(map(issubclass, map(type, arrays), repeat(Array))),
        ]


def census(arrays: list[mx.array]) -> Census:
    """Find the buffers of these arrays. A shared buffer counts for the first array that has it."""
    return Census(arrays, buffers_of(arrays))


def _by_id(facts: dict[int, Any], arrays: list[mx.array], default: object) -> list[Any]:
    return [facts.get(id(array), default) for array in arrays] if facts else [default] * len(arrays)


def current_totals() -> Memory:
    """Return the totals of all live arrays. This waits for nothing."""
    with lock, collector.paused():
        return census(everything()).totals()


class ArrayList(NamedTuple):
    records: list[ArrayRecord]
    totals: Memory
    arrays: list[weakref.ref[mx.array]]
    """One for each record."""


def list_arrays() -> ArrayList:
    """Return a record of every live array. This waits for nothing."""
    with lock, collector.paused():
        taken = census(everything())
        found = list(map(ArrayRecord, *taken.columns()))
        listed = ArrayList(found, taken.totals(), list(map(weakref.ref, taken.arrays)))
        del taken
    return listed
