"""Every live MLX array in the process, with totals that add up to MLX's counters."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple, TypeVar

import mlx.core as mx

from pyarray._arrays import freed
from pyarray._arrays.array import Array
from pyarray._arrays.graph import buffer_size
from pyarray._arrays.placeholder import Placeholder
from pyarray._base.errors import BadValueError
from pyarray._cpython import collector
from pyarray._cpython.locking import lock
from pyarray._lifetime import pins
from pyarray._lifetime.sweep import records
from pyarray._native import probe
from pyarray._native.probe import is_array

from .buffers import Buffers, buffers_of


class Record:
    """Lets a dataclass be read by key too, as in `dict(record)` and `**record`."""

    __slots__ = ()
    __match_args__: ClassVar[tuple[str, ...]]

    def keys(self) -> Iterable[str]:
        return self.__match_args__

    def __getitem__(self, key: str) -> Any:
        if key not in self.__match_args__:
            raise KeyError(key)
        return getattr(self, key)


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


@dataclass(slots=True)
class Totals(Record):
    arrays: int
    held_bytes: int
    unowned_bytes: int
    active_bytes: int
    cache_bytes: int
    peak_bytes: int
    in_flight_bytes: int


def is_live(obj: object) -> bool:
    return is_array(obj) and type(obj) is not Placeholder and type(obj) not in freed.classes


def everything() -> list[mx.array]:
    gone = {Placeholder, *freed.classes}
    return [array for array in probe.instances(mx.array) if type(array) not in gone]


def columns(arrays: list[mx.array], buffers: Buffers) -> list[Iterable[Any]]:
    """The values of each field of `ArrayRecord`."""
    holders = {key: tuple(labels) for key, labels in pins.holders_by_array().items()}
    shared = [False] * len(arrays)
    for index, owner in enumerate(buffers.owners):
        if owner != index:
            shared[index] = shared[owner] = True
    described = records(arrays)
    return [
        *(map(attrgetter(field), described) for field in ("name", "dtype", "shape", "nbytes")),
        [size or 0 for size in buffers.sizes],
        _by_id(pins.counts(), arrays, 0),
        _by_id(holders, arrays, ()),
        [size is None for size in buffers.sizes],
        shared,
        [isinstance(array, Array) for array in arrays],
    ]


def _by_id(facts: dict[int, Any], arrays: list[mx.array], default: object) -> list[Any]:
    return [facts.get(id(array), default) for array in arrays] if facts else [default] * len(arrays)


def add_up(buffers: Buffers) -> Totals:
    held = sum(buffers.owned)
    active = mx.get_active_memory()
    cache, peak = mx.get_cache_memory(), mx.get_peak_memory()
    return Totals(len(buffers.sizes), held, max(0, active - held), active, cache, peak, 0)


def held_bytes() -> int:
    with lock, collector.paused():
        return mx.get_array_buffer_size([a for a in everything() if buffer_size(a) is not None])


class Census(NamedTuple):
    records: list[ArrayRecord]
    totals: Totals
    arrays: list[weakref.ref[mx.array]]
    """One for each record."""


def census(*, in_flight: bool = False) -> Census:
    """It waits for nothing."""
    with lock, collector.paused():
        arrays = everything()
        buffers = buffers_of(arrays)
        totals = add_up(buffers)
        found = list(map(ArrayRecord, *columns(arrays, buffers)))
        references = list(map(weakref.ref, arrays))
    if in_flight:
        totals.unowned_bytes, totals.in_flight_bytes = 0, totals.unowned_bytes
    return Census(found, totals, references)


def largest(found: list[R], limit: int | None, min_bytes: int) -> list[R]:
    for name, value in (("limit", 0 if limit is None else limit), ("min_bytes", min_bytes)):
        if not hasattr(value, "__index__") or value < 0:
            raise BadValueError(f"{name} must be a whole number, 0 or more, not {value!r}.")
    chosen = [record for record in found if record.buffer_bytes >= min_bytes]
    for key in ("nbytes", "buffer_bytes"):
        chosen.sort(key=attrgetter(key), reverse=True)
    return chosen[:limit]
