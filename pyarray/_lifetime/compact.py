"""Curing pending graphs and oversized views in place."""

from collections import Counter
from dataclasses import replace

import mlx.core as mx

from pyarray._arrays.buffers import buffers_of
from pyarray._arrays.dtypes import stream_for
from pyarray._arrays.live import is_live
from pyarray._arrays.overwrite import TRANSFORM, overwrite
from pyarray._arrays.placeholder import in_transform
from pyarray._arrays.wrappers import evaluate
from pyarray._base.text import ONLY_SCALARS
from pyarray._cpython.locking import lock
from pyarray._holders import in_flight
from pyarray._holders.arguments import holders_only
from pyarray._probe.probe import arrays_under, call_on
from pyarray._records.array import is_oversized

from .result import Level, SweepResult, outcome, records
from .sweep import shared_with_threads


def compact(*objs: object) -> SweepResult:
    """Evaluate what is pending under `objs`, and give oversized views tight buffers of their own.

    Values, identities and pins stay as they are. `freed` lists the views that let go of a buffer.
    """
    return replace(_compact(holders_only(objs, "compact")), _verb="compacted")


def _compact(holders: list[object]) -> SweepResult:
    arrays = list(filter(is_live, arrays_under(holders)))
    if in_transform():
        return outcome(records(arrays), dict.fromkeys(range(len(arrays)), TRANSFORM), None)
    with in_flight.waited_for() as is_settled:
        return _tighten(arrays, Level(mx.get_active_memory(), in_flight=not is_settled))


def _tighten(arrays: list[mx.array], before: Level) -> SweepResult:
    evaluate(arrays)
    arrays[:] = _oversized(arrays)
    copies = list(map(_tight_copy, arrays))
    evaluate(copies)
    with lock:
        refusals = shared_with_threads(arrays)
        refusals = dict.fromkeys(range(len(arrays)), *refusals.values()) if refusals else {}
        if not refusals:
            refusals = overwrite(arrays, copies, list(map(type, arrays)))
    del copies
    evaluate(arrays)  # Assigning leaves a reshape pending where a shape starts with 1.
    in_flight.wait()
    return outcome(records(arrays), refusals, before)


def _oversized(arrays: list[mx.array]) -> list[mx.array]:
    """Return the views that use at most half of their buffer, together with the others on it."""
    (sizes, owners, _), used = buffers_of(arrays), Counter[int]()
    for array, owner in zip(arrays, owners, strict=True):
        used[owner] += array.nbytes
    return [
        array
        for array, size, owner in zip(arrays, sizes, owners, strict=True)
        if size and size - used[owner] >= ONLY_SCALARS and is_oversized(size, used[owner])
    ]


def _tight_copy(array: mx.array) -> mx.array:
    # Not `mx.contiguous`, which keeps a buffer that is up to 16 KiB too large.
    return call_on(stream_for(array.dtype), lambda: mx.array(array))
