"""Dropping an array's buffer in place.

Everything here leans on behaviour that MLX does not document, so it is checked at first use.
`array[...] = value` points the Python object at `value` and lets go of the old buffer, and
graphs built earlier keep their own reference. A placeholder, the stand-in that `vmap` traces
with, has no data and no way to compute any: evaluating whatever depends on it raises.
"""

import functools
from collections.abc import Iterable
from contextlib import suppress

import mlx.core as mx

from pyarray._base.errors import unsupported
from pyarray._base.text import DTYPES
from pyarray._native import probe

WHOLE = ...


class Placeholder(mx.array):
    """A class of its own keeps these out of sweeps and listings."""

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
            mx.vmap(capture)(mx.zeros((1,), dtype, stream=mx.cpu))
    return made[dtype]


def no_data(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    """A new array that cannot be evaluated. It is on the CPU, since a GPU has no float64."""
    if not shape:  # Broadcasting would give the placeholder itself.
        return mx.stop_gradient(_placeholder(dtype), stream=mx.cpu)
    return mx.broadcast_to(_placeholder(dtype), shape, stream=mx.cpu)


def nothings(kinds: Iterable[tuple[str, tuple[int, ...]]]) -> list[mx.array]:
    """For each dtype's name and shape, what to assign so that an array has no data.

    Each array gets a node of its own, by which an error can tell it from the others.
    """
    shared = functools.cache(lambda name: _placeholder(DTYPES[name]))
    # Assigning makes that node by broadcasting, unless the shapes are equal.
    return [shared(name) if shape else no_data(shape, DTYPES[name]) for name, shape in kinds]


def in_transform() -> bool:
    """Whether this thread is inside `grad`, `compile`, `vmap` or the like."""
    try:
        mx.async_eval(_placeholder(mx.float32))
    except (ValueError, RuntimeError) as error:
        return isinstance(error, ValueError)
    raise unsupported("a placeholder can be evaluated")


@functools.cache
def check_support() -> None:
    """Call outside any transform."""
    sample = mx.array([1.0, 2.0])
    earlier = mx.negative(sample, stream=mx.cpu)
    sample[WHOLE] = _placeholder(mx.float32)
    if earlier.tolist() != [-1.0, -2.0]:
        raise unsupported("freeing changes a graph built earlier")
    with suppress(RuntimeError):
        mx.eval(sample)
        raise unsupported("a freed array can be evaluated")
