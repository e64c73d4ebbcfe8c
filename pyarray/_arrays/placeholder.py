"""Dropping an array's buffer in place.

Everything here leans on behaviour that MLX does not document, so it is checked at first use.
`array[...] = value` points the Python object at `value` and lets go of the old buffer, and
graphs built earlier keep their own reference. A placeholder, the stand-in that `vmap` traces
with, has no data and no way to compute any: evaluating whatever depends on it raises.
"""

import functools
from contextlib import suppress

import mlx.core as mx

from pyarray._base.errors import PyArrayError

WHOLE = ...


class Placeholder(mx.array):
    """A class of its own keeps these out of sweeps and listings."""

    __slots__ = ()


class _Traced(Exception):
    pass


made: dict[mx.Dtype, Placeholder] = {}


def _placeholder(dtype: mx.Dtype) -> mx.array:
    def capture(traced: mx.array) -> mx.array:
        traced.__class__ = Placeholder
        made.setdefault(dtype, traced)  # type: ignore[arg-type]
        raise _Traced

    if dtype not in made:
        # Not `compile`: its stand-ins are real values when compilation is turned off.
        with suppress(_Traced):
            mx.vmap(capture)(mx.zeros((1,), dtype, stream=mx.cpu))
    return made[dtype]


def nothing(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    """What to assign to an array of this shape so that it has no data, in a node of its own."""
    # Assigning broadcasts, which makes a new node unless the shape is the same.
    return _placeholder(dtype) if shape else mx.stop_gradient(_placeholder(dtype), stream=mx.cpu)


def no_data(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    """A new array that cannot be evaluated. It is on the CPU, since a GPU has no float64."""
    return mx.broadcast_to(nothing(shape, dtype), shape, stream=mx.cpu)


def in_transform() -> bool:
    """Whether this thread is inside `grad`, `compile`, `vmap` or the like."""
    try:
        mx.async_eval(_placeholder(mx.float32))
    except (ValueError, RuntimeError) as error:
        return isinstance(error, ValueError)
    raise _unsupported("a placeholder can be evaluated")


@functools.cache
def check_support() -> None:
    """Call outside any transform."""
    probe = mx.array([1.0, 2.0])
    earlier = mx.negative(probe, stream=mx.cpu)
    with mx.stream(mx.cpu):
        probe[WHOLE] = nothing((2,), mx.float32)
    if earlier.tolist() != [-1.0, -2.0]:
        raise _unsupported("freeing changes a graph built earlier")
    with suppress(RuntimeError):
        mx.eval(probe)
        raise _unsupported("a freed array can be evaluated")


def _unsupported(symptom: str) -> PyArrayError:
    return PyArrayError(
        f"pyarray cannot free arrays safely with this MLX: {symptom}. Nothing was freed. "
        "Upgrade pyarray, or install mlx 0.32.5."
    )
