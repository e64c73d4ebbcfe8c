"""Changing a NumPy array's dtype, refusing any change of value beyond rounding a float."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from pyarray._base.errors import BadValueError

from .dtypes import dtype_name

_BFLOAT16_OVERFLOW = 2.0**128 - 2.0**119
_INFINITE = "which would become infinite. Use a wider dtype, or clip it first"

Refuse = Callable[[Any, str], None]


def element(index: int, shape: Sequence[int]) -> str:
    position = "".join(f"[{i}]" for i in np.unravel_index(index, shape))
    return f"element {position}" if position else "the value"


def cast(source: NDArray[Any], target: mx.Dtype) -> NDArray[Any]:
    """Return `source` in NumPy's nearest dtype to `target`.

    Python numbers come as dtype `object`.
    """
    name = dtype_name(target)
    storage = np.dtype("float32" if target == mx.bfloat16 else name)
    if source.dtype.name == name:
        return source.astype(storage, copy=False)
    flat = source.reshape(-1)

    def refuse(bad: Any, problem: str) -> None:
        if np.any(bad):
            index = int(np.argmax(bad))
            value = flat.item(index)
            if isinstance(value, int) and value.bit_length() > 1024:
                value = f"{value.bit_length()} bits long"
            where = element(index, source.shape)
            raise BadValueError(f"Cannot make {name}: {where} is {value}, {problem}.")

    real, imag = flat.real, flat.imag if flat.dtype.kind == "c" else np.zeros(())
    if flat.dtype == object:
        real = np.array([value.real for value in flat], object)
        imag = np.array([value.imag for value in flat], np.float64)
    if storage.kind != "c":
        refuse(imag != 0, "which has an imaginary part. Use complex64, or take the real part")
    with np.errstate(all="ignore"):
        if storage.kind in "biu":
            return _to_integer(real, storage, refuse).reshape(source.shape)
        if flat.dtype == object:
            refuse([type(v) is int and abs(v) > sys.float_info.max for v in real], _INFINITE)
            real = real.astype(np.float64)
        result = (flat if storage.kind == "c" else real).astype(storage)
        limit = _BFLOAT16_OVERFLOW if target == mx.bfloat16 else math.inf
        refuse(np.isfinite(real) & (abs(result.real) >= limit), _INFINITE)
        if storage.kind == "c":
            refuse(np.isfinite(imag) & np.isinf(result.imag), _INFINITE)
    return result.reshape(source.shape)


def _to_integer(values: NDArray[Any], storage: np.dtype[Any], refuse: Refuse) -> NDArray[Any]:
    low, high = (0, 1) if storage.kind == "b" else (np.iinfo(storage).min, np.iinfo(storage).max)
    if values.dtype.kind not in "biu":
        values = values.astype(np.result_type(values.dtype, np.float64))
        refuse(values % 1 != 0, "which is not a whole number. Round it, or use a float dtype")
    if values.dtype.kind != "b":
        # `high + 1` is a power of two, so a float holds it exactly.
        outside = (values < low) | (values >= high + 1)
        refuse(outside, f"outside {low} to {high}. Use a wider dtype, or clip it first")
    return values.astype(storage)
