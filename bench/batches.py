"""`map_batches` against a plain loop with the best batch size that fits the same budget."""

from collections.abc import Callable, Iterator
from functools import partial

import mlx.core as mx

import pyarray as pa

from .measure import Row, compare, timed

ROWS = 16_384


def nearest(centres: mx.array, points: mx.array) -> mx.array:
    return mx.square(points[:, None] - centres).sum(axis=2).argmin(axis=1)


def by_hand(fn: Callable[[mx.array], mx.array], data: mx.array, size: int) -> None:
    results = []
    for start in range(0, len(data), size):
        results.append(fn(data[start : start + size]))
        mx.eval(results[-1])
    mx.eval(mx.concatenate(results))


def peak(work: Callable[[], object]) -> int:
    mx.reset_peak_memory()
    work()
    return mx.get_peak_memory()


def rows() -> Iterator[Row]:
    data, fn = mx.random.normal((ROWS, 64)), partial(nearest, mx.random.normal((128, 64)))
    budget = peak(partial(by_hand, fn, data, ROWS)) // 10
    loops = {2**n: partial(by_hand, fn, data, 2**n) for n in range(3, 14)}
    fitting = [size for size, loop in loops.items() if peak(loop) <= budget]
    # In turns, so that a slow moment of the machine cannot pick the size.
    _, best = min((timed(loops[size])(), size) for _ in range(7) for size in fitting)
    for parallel, streams in ((False, "one stream"), (True, "all cores")):
        with pa.configure(device_memory=budget, memory_fill_ratio=1, parallel_fallback=parallel):
            work = f"`map_batches` on {streams}, against the best hand-picked size"
            row = compare(
                work, timed(lambda: pa.map_batches(fn, data)), timed(loops[best]), 1.15, 21
            )
        yield row._replace(detail=f"{row.detail} at {best} rows")
