"""MLX's dtypes by name, and where each can be computed."""

import functools

import mlx.core as mx


@functools.cache
def dtype_name(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]


DTYPES = {dtype_name(dtype): dtype for dtype in vars(mx).values() if isinstance(dtype, mx.Dtype)}


def stream_for(*dtypes: mx.Dtype) -> mx.Device:
    """Return the stream on which to compute with this dtype, since a GPU has no float64."""
    return mx.Device(mx.cpu) if mx.float64 in dtypes else mx.default_device()
