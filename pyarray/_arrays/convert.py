"""Turning Python and NumPy data into an MLX array without changing any value."""

import math
import operator
import reprlib
import sys
import warnings
from collections.abc import Mapping, Sequence
from itertools import chain, islice
from typing import Any, TypeAlias

import mlx.core as mx
import numpy as np
from numpy.typing import DTypeLike, NDArray

from pyarray._base.errors import BadTypeError, BadValueError
from pyarray._cpython.frames import package_of, stack

from .cast import cast, element
from .dtypes import DTYPES, stream_for
from .freed import refuse_freed

DtypeLike: TypeAlias = mx.Dtype | DTypeLike
ShapeLike: TypeAlias = int | Sequence[int]

_PYTHON = {bool: mx.bool_, int: mx.int32, float: mx.float32, complex: mx.complex64}
_NARROWED = {"c": mx.complex64, "f": mx.float64}
_MAX_AXIS = 2**31 - 1
_MAX_DIMS = 64


def to_dtype(dtype: Any) -> mx.Dtype:
    if isinstance(dtype, mx.Dtype):
        return dtype
    if isinstance(dtype, type) and dtype in _PYTHON:
        return _PYTHON[dtype]
    try:
        name = dtype.lower().rstrip("_") if isinstance(dtype, str) else np.dtype(dtype).name
    except (TypeError, ValueError):
        name = ""
    if dtype is None or name not in DTYPES:
        raise BadTypeError(f"MLX has no dtype {dtype!r}. Use one of: {', '.join(DTYPES)}.")
    return DTYPES[name]


def is_dtype(value: object) -> bool:
    """Whether the value has one of the forms that `to_dtype` takes."""
    return isinstance(value, mx.Dtype | np.dtype | type | str)


def to_shape(shape: Any, *, wildcard: bool = False) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        raise BadTypeError(f"A shape is an int or a sequence of ints, not {shape!r}.") from None
    if sizes.count(-1) > (1 if wildcard else 0) or not all(
        -1 <= size <= _MAX_AXIS for size in sizes
    ):
        extra = ", and at most one -1" if wildcard else ""
        raise BadValueError(f"Bad shape {sizes}: use sizes from 0 to {_MAX_AXIS}{extra}.")
    return sizes


def convert(data: Any, dtype: Any = None, shape: Any = None, *, warn: bool = True) -> mx.array:
    """Return a plain array with the values of `data`, or raise an error that names a bad one."""
    target = None if dtype is None else to_dtype(dtype)
    sizes = None if shape is None else to_shape(shape, wildcard=True)
    if sizes is not None and -1 not in sizes and hasattr(data, "__next__"):
        data = list(islice(data, math.prod(sizes) + 1))  # It may never end.
    result = _convert(data, target)
    if warn and target is None and result.dtype == mx.float64 and not isinstance(data, mx.array):
        warn_of_float64(mx.default_device())
    if sizes is None or sizes == result.shape:
        return result
    known = math.prod(size for size in sizes if size != -1)
    if (known == 0 or result.size % known) if -1 in sizes else known != result.size:
        raise BadValueError(
            f"{result.size} values of shape {result.shape} do not fit shape {sizes}. "
            "Give a shape with as many elements, or -1 for one size."
        )
    return mx.reshape(result, sizes, stream=stream_for(result.dtype))


def warn_of_float64(device: mx.Device) -> None:
    if device.type == mx.gpu:
        frames = stack(sys._getframe())
        warnings.warn(
            "This data is float64, which the GPU cannot compute with. Pass dtype=mx.float32 to "
            "round it, or dtype=mx.float64 and compute with stream=mx.cpu.",
            stacklevel=next((i for i, f in enumerate(frames, 1) if package_of(f) != "pyarray"), 1),
        )


def _convert(data: Any, target: mx.Dtype | None) -> mx.array:
    if isinstance(data, mx.array):
        refuse_freed([data])
        if target is not None and target != data.dtype:
            cast(_to_numpy(data), target)
        # Staying in MLX keeps the array's place in its graph, and so its gradient.
        target = target or data.dtype
        return mx.astype(data, target, stream=stream_for(target, data.dtype))
    if (typed := _typed(data)) is not None:
        return _to_mlx(typed, target or DTYPES.get(typed.dtype.name) or _NARROWED[typed.dtype.kind])
    if isinstance(data, range) and data and max(map(abs, (data.start, data.stop))) < 2**30:
        return _to_mlx(np.arange(data.start, data.stop, data.step), target or mx.int32)
    level, shape, mixed = [data], list[int](), False
    while level and not (types := set(map(type, level))) <= _PYTHON.keys():
        if (stacked := _stack(level, shape)) is not None:
            return _convert(stacked, target)
        mixed = mixed or any(issubclass(cls, mx.array) for cls in types)
        rows = list(map(_row, level))
        if (length := _common_length(rows, shape)) is None:
            level = [_number(leaf, i, shape) for i, leaf in enumerate(level)]
        elif len(shape) == _MAX_DIMS or (shape and id(data) in map(id, level)):
            raise BadValueError(f"The data contains itself, or has more than {_MAX_DIMS} levels.")
        else:
            level = list(chain.from_iterable(row or () for row in rows))
            shape.append(length)
    source, default = _from_numbers(level)
    result = _to_mlx(source.reshape(shape), target or default)
    if mixed and isinstance(data, list | tuple):
        items = [_convert(item, result.dtype) for item in data]
        return mx.stack(items, stream=stream_for(result.dtype))
    return result


def _to_numpy(array: mx.array) -> NDArray[Any]:
    refuse_freed([array])
    return np.array(mx.astype(array, mx.float32) if array.dtype == mx.bfloat16 else array)


def _typed(data: Any) -> NDArray[Any] | None:
    """Return `data` as a NumPy array, if it has a numeric element type of its own."""
    if isinstance(data, mx.array):
        return _to_numpy(data)
    if np.ma.is_masked(data):
        raise BadValueError("MLX has no masked arrays. Choose a value with data.filled(value).")
    if isinstance(data, list | tuple | str):
        return None
    if not hasattr(data, "__array__"):
        try:
            data = memoryview(data)
        except TypeError:
            return None
    array = np.asarray(data)
    return array if array.dtype.kind in "biufc" or array.dtype.name in DTYPES else None


def _stack(items: list[Any], shape: list[int]) -> Any:
    """Return the items stacked into one array, if they are arrays of one shape and dtype."""
    in_mlx = all(isinstance(item, mx.array) for item in items)
    if not in_mlx and not all(isinstance(item, np.generic | np.ndarray) for item in items):
        return None
    if len({(item.shape, item.dtype) for item in items}) > 1:
        return None
    full = (*shape, *items[0].shape)
    if in_mlx:
        refuse_freed(items)
        stream = stream_for(items[0].dtype)
        return mx.reshape(mx.stack(items, stream=stream), full, stream=stream)
    plain = _typed(items[0]) is not None and not any(map(np.ma.is_masked, items))
    return np.array(items).reshape(full) if plain else None


def _row(item: Any) -> list[Any] | None:
    """Return the items at one level of nesting, or None for a single value."""
    if isinstance(item, str | Mapping) or getattr(item, "ndim", None) == 0:
        return None
    if isinstance(item, range) and item[_MAX_AXIS:]:
        raise BadValueError(f"{item} is too long: an axis has at most {_MAX_AXIS} elements.")
    if (typed := _typed(item)) is not None:
        return list(typed.tolist())
    return list(item) if np.iterable(item) else None


def _common_length(rows: list[list[Any] | None], shape: list[int]) -> int | None:
    lengths = [None if row is None else len(row) for row in rows]
    for i, length in enumerate(lengths):
        if length != lengths[0]:
            first, other = (
                f"{n} long" if n is not None else "a single value" for n in (lengths[0], length)
            )
            raise BadValueError(
                f"The data is ragged: {element(0, shape)} is {first}, but {element(i, shape)} is "
                f"{other}. Pad the rows to one length."
            )
    return lengths[0]


def _from_numbers(numbers: list[Any]) -> tuple[NDArray[Any], mx.Dtype]:
    """Return a NumPy array that holds the numbers exactly, and their default dtype in MLX."""
    types = set(map(type, numbers))
    default = _PYTHON[next((cls for cls in (complex, float, int, bool) if cls in types), float)]
    if default == mx.int32 and not -(2**31) <= min(numbers) <= max(numbers) < 2**31:
        default = mx.int64
    try:
        return np.array(numbers, types.pop() if len(types) == 1 else object), default
    except OverflowError:
        return np.array(numbers, object), default


def _number(leaf: Any, index: int, shape: Sequence[int]) -> complex:
    if isinstance(leaf, np.generic | np.ndarray | mx.array) and (typed := _typed(leaf)) is not None:
        leaf = typed.astype(np.float64).item() if typed.dtype.kind in "fV" else typed.item()
    for cls in _PYTHON:
        if isinstance(leaf, cls):
            return cls(leaf)  # type: ignore[no-any-return]
    raise BadTypeError(
        f"Cannot make an array: {element(index, shape)} is {reprlib.repr(leaf)}, a "
        f"{type(leaf).__name__}. Convert it to a bool, int, float or complex first."
    )


def _to_mlx(source: NDArray[Any], target: mx.Dtype) -> mx.array:
    if source.ndim and max(source.shape) > _MAX_AXIS:
        raise BadValueError(f"Shape {source.shape} is too large: an axis has at most {_MAX_AXIS}.")
    values = cast(source, target)
    # MLX reads no stride that is negative or that is not a whole number of elements.
    if not values.flags.aligned or any(s < 0 or s % values.itemsize for s in values.strides):
        values = values.copy()
    return mx.array(values, dtype=target)
