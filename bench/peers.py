"""Sweeping and listing 100,000 arrays, against JAX on the CPU."""

import gc
from collections.abc import Callable, Iterator

import jax
import mlx.core as mx
import numpy as np

import pyarray as pa

from .measure import Row, compare, timed

COUNT = 100_000
jax.config.update("jax_platforms", "cpu")


def data() -> list[np.ndarray]:
    return [np.ones(1 + i % 16, np.float32) for i in range(COUNT)]


def on(make: Callable[[], list], work: Callable[[list], object]) -> Callable[[], float]:
    def run() -> float:
        arrays = make()
        gc.collect()
        return timed(lambda: work(arrays))()

    return run


def ours() -> list[mx.array]:
    return pa.track([mx.array(values) for values in data()])


def theirs() -> list[jax.Array]:
    return jax.block_until_ready(jax.device_put(data()))


def delete(arrays: list[jax.Array]) -> None:
    for array in arrays:
        array.delete()


def sweep(arrays: list[pa.Array]) -> None:
    if len(pa.sweep().freed) != len(arrays):
        raise SystemExit("The sweep left arrays behind.")


def rows() -> Iterator[Row]:
    work = "Sweep 100,000 live arrays, against JAX's `delete()` on each"
    yield compare(work, on(ours, sweep), on(theirs, delete), 1.0, 5)
    yield compare(
        "`live_arrays()` at 100,000, against `jax.live_arrays()` sorted by size",
        on(ours, lambda _: pa.live_arrays()),
        on(theirs, lambda _: sorted(jax.live_arrays(), key=lambda a: a.nbytes, reverse=True)),
        1.5,
        5,
    )
