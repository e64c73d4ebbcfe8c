"""Sweeping and listing 100,000 arrays, against JAX on the CPU."""

import gc
from collections import deque
from collections.abc import Callable, Iterator
from itertools import repeat
from operator import attrgetter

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
    return [pa.track(mx.array(values)) for values in data()]


def theirs() -> list[jax.Array]:
    return jax.block_until_ready(jax.device_put(data()))


def delete(arrays: list[jax.Array]) -> None:
    for array in arrays:
        array.delete()


def sweep(arrays: list[pa.Array]) -> None:
    if len(pa.sweep().freed) != len(arrays):
        raise SystemExit("The sweep left arrays behind.")


def listed(_: object) -> None:
    sorted(jax.live_arrays(), key=lambda array: array.nbytes, reverse=True)


def least_sweep(arrays: list[mx.array]) -> None:
    deque(map(attrgetter("dtype", "shape"), arrays), 0)
    deque(map(mx.array.__setitem__, arrays, repeat(...), repeat(mx.array(0.0))), 0)


def least_listing(arrays: list[mx.array]) -> None:
    deque(map(attrgetter("dtype", "shape", "nbytes"), arrays), 0)
    deque(map(mx.get_array_buffer_size, [*arrays, arrays]), 0)


def rows() -> Iterator[Row]:
    for work, mine, peer, target in (
        ("Sweep 100,000 live arrays, against JAX's `delete()` on each", sweep, delete, 1.0),
        ("Floor of that: MLX's calls to describe and empty each", least_sweep, delete, None),
        (
            "`live_arrays()` at 100,000, against JAX's, sorted by size",
            lambda _: pa.live_arrays(),
            listed,
            1.5,
        ),
        ("Floor of that: MLX's calls to describe each and its buffer", least_listing, listed, None),
    ):
        yield compare(work, on(ours, mine), on(theirs, peer), target, 5)
