"""Checking the readers of settings, on an MLX that pyarray has not been tested with.

`settings.h` takes each primitive's state apart by position. If MLX reorders fields of one type,
that still compiles, and `chunk` would compute wrong values. So each reader is first given pending
operations whose settings are known and all differ. None of them is evaluated.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mlx.core as mx

from .interface import Model

Case = tuple[str, Callable[[], mx.array], list[int]]
"""A class of primitives, a function that builds one, and what its reader must give."""


def drop_misread_rules(model: Model) -> None:
    for primitive, build, expected in cases():
        try:
            is_right = model.settings_of(build(), primitive) == expected
        except (TypeError, ValueError, RuntimeError):  # MLX's function has changed too.
            is_right = False
        if not is_right:
            model.drop_rules(primitive)


def cases() -> Iterator[Case]:
    x, picks = mx.zeros((9, 10, 11, 12)), mx.zeros((9, 10, 11, 12), mx.uint32)
    yield "Transpose", lambda: x.transpose(2, 0, 3, 1), [2, 0, 3, 1]
    yield "Slice", lambda: x[1:9:2, 0:10:3, 2:11:4, 3:12:5], [2, 3, 4, 5, 1, 0, 2, 3]
    yield "AsStrided", lambda: mx.as_strided(x.flatten(), (2, 3), (7, 5), 4), [7, 5]
    yield "Contiguous", lambda: mx.contiguous(x, allow_col_major=True), [1]
    yield "Contiguous", lambda: mx.contiguous(x), [0]
    yield "Sort", lambda: mx.sort(x, 2), [2]
    yield "ArgSort", lambda: mx.argsort(x, 2), [2]
    yield "Partition", lambda: mx.partition(x, 5, 2), [2]
    yield "ArgPartition", lambda: mx.argpartition(x, 5, 2), [2]
    yield "ArgReduce", lambda: mx.argmax(x, 3, keepdims=True), [3]
    yield "Concatenate", lambda: mx.concatenate([x, x], 2), [2]
    yield "Split", lambda: mx.split(x, [5], 2)[0], [2]
    yield "Gather", lambda: mx.take(x, picks[0, 0, 0], 2), [2]
    yield "GatherAxis", lambda: mx.take_along_axis(x, picks, 2), [2]
    yield "ScatterAxis", lambda: mx.put_along_axis(x, picks, x, 3), [3]
    yield "Scan", lambda: mx.cummax(x, 3), [3]
    yield "FFT", lambda: mx.fft.fftn(x, axes=(1, 3)), [1, 3, 0]
    yield "FFT", lambda: mx.fft.ifftn(x, axes=(2, 3)), [2, 3, 1]
    yield "Reduce", lambda: mx.sum(x, (1, 3), keepdims=True), [1, 3, 1]
    yield "Reduce", lambda: mx.prod(x, 2, keepdims=True), [2, 1]
    yield "Reduce", lambda: mx.max(x, 2, keepdims=True), [2, 0]
    yield "Pad", lambda: mx.pad(x[0, 0], [(2, 3), (4, 5)]), [0, 2, 1, 4]
    yield from _products()
    yield "Convolution", _convolution, [2, 1, 1, 1, 1, 0, 4, 10, 2, 8, 12, 5, 12, 3, 9, 13]
    yield "RoPE", partial(_rope, x, 6), [6]
    for flag in (True, False):
        yield "CustomKernel", partial(_custom_kernel, x, flag), [flag, 0]


def _rope(x: mx.array, features: int) -> mx.array:
    """Build a pending RoPE. Only a GPU has this primitive."""
    return mx.fast.rope(
        x, features, traditional=False, base=7.0, scale=8.0, offset=9, stream=mx.gpu
    )


def _custom_kernel(x: mx.array, copies_input: bool) -> mx.array:
    """Build a pending custom kernel. Only a GPU has this primitive."""
    define = mx.fast.cuda_kernel if mx.cuda.is_available() else mx.fast.metal_kernel
    kernel: Any = define("known", ["x"], ["y"], "", ensure_row_contiguous=copies_input)
    sizes = {"grid": (1, 1, 1), "threadgroup": (1, 1, 1), "output_shapes": [x.shape]}
    result: mx.array = kernel(inputs=[x], output_dtypes=[x.dtype], stream=mx.gpu, **sizes)[0]
    return result


def _products() -> Iterator[Case]:
    rows, matrices, picks = mx.zeros((2, 1, 64)), mx.zeros((2, 64, 64)), mx.zeros(2, mx.uint32)
    packed, scales = mx.zeros((2, 64, 8), mx.uint32), mx.zeros((2, 64, 1))  # In 4 bits.
    quantized = partial(mx.quantized_matmul, rows, packed, scales, scales)
    gathered = partial(mx.gather_mm, rows, matrices, rhs_indices=picks)
    both = partial(mx.gather_qmm, rows, packed, scales, scales, rhs_indices=picks)
    for flag in (True, False):
        yield "QuantizedMatmul", partial(quantized, transpose=flag), [flag, 0]
        yield "GatherMM", partial(gathered, sorted_indices=flag), [0, flag]
        yield "GatherQMM", partial(both, transpose=not flag, sorted_indices=flag), [not flag, flag]


def _convolution() -> mx.array:
    return mx.conv_general(
        mx.zeros((1, 20, 20, 4)),
        mx.zeros((6, 3, 3, 2)),
        stride=(2, 3),
        padding=((4, 5), (6, 7)),
        kernel_dilation=(8, 9),
        input_dilation=(12, 13),
        groups=2,
        flip=True,
    )
