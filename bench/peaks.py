"""`estimate` against MLX's peak counter, and its time on a very large graph."""

import statistics
from collections.abc import Callable, Iterator

import mlx.core as mx

import pyarray as pa

from .graphs import GRAPHS, Pending
from .measure import Row, duration, timed


def estimated_and_measured(build: Callable[[], Pending]) -> tuple[int, int]:
    results, _held = build()
    estimate = pa.estimate(results)
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(results)
    mx.synchronize()
    return estimate.bytes, mx.get_peak_memory() - before


def seconds_for(nodes: int) -> float:
    x = one = mx.ones(4)
    for _ in range(nodes):
        x = x + one
    return timed(lambda: pa.estimate(x))()


def rows() -> Iterator[Row]:
    for build in GRAPHS:
        runs = [estimated_and_measured(build) for _ in range(3)]
        ours, theirs = (statistics.median(side) / 2**20 for side in zip(*runs, strict=True))
        work = f"`estimate` against the measured rise: {build.__name__.replace('_', ' ')}"
        yield Row(work, ours / theirs, None, f"{ours:.1f} MiB against {theirs:.1f} MiB")
    large, small = seconds_for(1_000_000), seconds_for(100_000)
    work = "`estimate`, for each of a million operations against 100,000"
    yield Row(work, large / small / 10, None, f"{duration(large)} against {duration(small)}")
