"""How the time of a snapshot grows with the number of arrays."""

from collections.abc import Callable, Iterator

import mlx.core as mx

import pyarray as pa

from .measure import Row, compare, timed


def per_array(count: int, shared: bool) -> Callable[[], float]:
    def run() -> float:
        arrays = [mx.array([i, i]) for i in range(count // 2)]
        table = [{"keys": a, "values": a[1:] if shared else mx.array([0])} for a in arrays]
        del arrays
        mx.eval(table)
        return timed(pa.snapshot)() / count

    return run


def rows() -> Iterator[Row]:
    for shared, which in ((False, "arrays"), (True, "arrays sharing buffers in pairs")):
        work = f"Snapshot time per array, 100,000 {which} against 10,000"
        yield compare(work, per_array(100_000, shared), per_array(10_000, shared), None, 3)
