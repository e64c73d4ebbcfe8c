"""How each cost for one array changes from 10,000 arrays to a million."""

import gc
import statistics
from collections import defaultdict
from collections.abc import Iterator

import mlx.core as mx

import pyarray as pa

from .measure import Row, duration, timed


def costs(count: int) -> dict[str, float]:
    def make() -> None:
        table.extend({"keys": (a := x + x), "values": a[1:]} for _ in range(count // 2))

    gc.collect()
    x, table, scope = pa.from_values([1, 2]), [], pa.scope()
    seconds = {"Making tracked arrays": timed(make)()}
    for start in range(0, len(table), 500):
        mx.eval(table[start : start + 500])
    seconds["`live_arrays()`"] = timed(pa.live_arrays)()
    seconds["`snapshot()`"] = timed(pa.snapshot)()
    seconds["`track()` with names"] = timed(lambda: pa.track(table, "table"))()
    with pa.pinned(table):
        seconds["`sweep()` with all pinned"] = timed(lambda: pa.sweep(keep=x))()
    seconds["`sweep()`"] = timed(lambda: pa.sweep(keep=x))()
    table.clear()
    scope.__enter__()
    make()
    seconds["Ending a scope"] = timed(scope.__exit__)()
    return {work: total / count for work, total in seconds.items()}


def rows() -> Iterator[Row]:
    small = defaultdict(list)
    for _ in range(5):
        for work, seconds in costs(10_000).items():
            small[work].append(seconds)
    for work, large in costs(1_000_000).items():
        usual = statistics.median(small[work])
        detail = f"{duration(large)} against {duration(usual)}"
        yield Row(
            f"{work}, for each of a million arrays against 10,000", large / usual, None, detail
        )
