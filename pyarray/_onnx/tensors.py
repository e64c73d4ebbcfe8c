"""MLX's dtypes and arrays as ONNX's."""

from collections.abc import Iterable
from typing import Any

import mlx.core as mx
import numpy as np

from pyarray._arrays import freed
from pyarray._arrays.convert import DtypeLike, to_dtype
from pyarray._arrays.dtypes import dtype_name
from pyarray._arrays.wrappers import evaluate
from pyarray._base.errors import BadValueError
from pyarray._base.extras import need

Shape = Iterable[int | str | None]

_NAMES = {"float32": "float", "float64": "double"}


def onnx() -> Any:
    return need("onnx", "onnx")


def element_type(dtype: DtypeLike) -> int:
    name = dtype_name(to_dtype(dtype))
    return int(onnx().TensorProto.DataType.Value(_NAMES.get(name, name).upper()))


def value_info(name: str, dtype: DtypeLike, shape: Shape) -> Any:
    sizes = list(shape) if np.iterable(shape) and not isinstance(shape, str) else [-1]
    sizes = [int(size) if isinstance(size, np.integer) else size for size in sizes]
    if not all(s is None or (type(s) is str and s) or (type(s) is int and s >= 0) for s in sizes):
        raise BadValueError(
            f"The shape of {name!r} is {shape!r}. Give sizes, and names for those that vary, such "
            "as ('batch', 3)."
        )
    return onnx().helper.make_tensor_value_info(name, element_type(dtype), sizes)


def header(name: str, array: mx.array) -> Any:
    return onnx().TensorProto(name=name, dims=array.shape, data_type=element_type(array.dtype))


def data(array: mx.array) -> memoryview:
    """Return the array's elements in row order.

    Only a strided array is copied, and not into MLX's memory.
    """
    freed.refuse_freed([array])
    alias = mx.array.__copy__(array)
    alias = alias.view(mx.uint16) if array.dtype == mx.bfloat16 else alias
    evaluate(alias)
    return np.ascontiguousarray(alias).reshape(-1).view(np.uint8).data


def inline(name: str, array: mx.array) -> Any:
    tensor = header(name, array)
    tensor.raw_data = bytes(data(array))
    return tensor
