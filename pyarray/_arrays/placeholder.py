"""Dropping an array's buffer in place.

Everything here leans on behaviour that MLX does not document, so it is checked at first use.
`array[...] = value` points the Python object at `value` and lets go of the old buffer, and
graphs built earlier keep their own reference. A placeholder, the stand-in that `vmap` traces
with, has no data and no way to compute any: evaluating whatever depends on it raises.
"""

import functools
from collections.abc import Iterable
from contextlib import suppress
from typing import Protocol

import mlx.core as mx

from pyarray._base.errors import unsupported
from pyarray._probe import probe

from .dtypes import DTYPES, dtype_name

WHOLE = ...


class Placeholder(mx.array):
    """An array with no data. Having its own class keeps it out of sweeps and listings."""

    __slots__ = ()


class _Traced(Exception):
    pass


made: dict[mx.Dtype, Placeholder] = {}


def _placeholder(dtype: mx.Dtype) -> mx.array:
    def capture(traced: mx.array) -> mx.array:
        probe.set_class(traced, Placeholder)
        made.setdefault(dtype, traced)  # type: ignore[arg-type]
        raise _Traced

    if dtype not in made:
        # Not `compile`: its stand-ins are real values when compilation is turned off.
        with suppress(_Traced):
            probe.quietly(lambda: mx.vmap(capture)(mx.zeros((1,), dtype, stream=mx.cpu)))
    return made[dtype]


def no_data(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    """Return an array that cannot be evaluated. It is on the CPU, since a GPU has no float64."""
    if not shape:  # Broadcasting would give the placeholder itself.
        return mx.stop_gradient(_placeholder(dtype), stream=mx.cpu)
    return mx.broadcast_to(_placeholder(dtype), shape, stream=mx.cpu)


class _Described(Protocol):
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...


def nothings(dtypes: Iterable[mx.Dtype], arrays: Iterable[_Described]) -> list[mx.array]:
    """Return a placeholder to assign to each array, so that the array has no data.

    `dtypes` has the dtypes of all of them. Each array gets a node of its own, by which an error can
    tell it from the others.
    """
    shared = {dtype_name(dtype): _placeholder(dtype) for dtype in dtypes}
    # Assigning makes that node by broadcasting, unless the shapes are equal.
    return [shared[a.dtype] if a.shape else no_data((), DTYPES[a.dtype]) for a in arrays]


def _refusal(array: mx.array) -> type[Exception]:
    """Return the class of the error that MLX raises for evaluating an array with no data.

    MLX raises it before it starts any work, so this waits for nothing.
    """
    try:
        probe.quietly(functools.partial(mx.async_eval, array))
    except (ValueError, RuntimeError) as error:
        return type(error)
    raise unsupported("an array with no data can be evaluated")


def in_transform() -> bool:
    """Whether this thread is inside `grad`, `compile`, `vmap` or the like."""
    return _refusal(_placeholder(mx.float32)) is ValueError


@functools.cache
def check_support() -> None:
    """Raise unless freeing works on this MLX.

    Call this through `probe.quietly`, and outside any transform. It evaluates nothing.
    """
    sample = mx.array([1.0, 2.0])
    earlier = mx.array.__copy__(sample)  # A graph refers to its inputs in the same way.
    sample[WHOLE] = _placeholder(mx.float32)
    _refusal(sample)
    with suppress(RuntimeError):
        if earlier.tolist() == [1.0, 2.0]:
            return
    raise unsupported("freeing changes a graph built earlier")
