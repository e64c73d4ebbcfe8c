"""Every stream in the process. MLX's library lists them, and its Python does not."""

import ctypes
import functools
from collections.abc import Callable

import mlx.core as mx

from pyarray._base.errors import unsupported

GET_STREAMS = "_ZN3mlx4core11get_streamsEv"

# A stream is three ints: its index, and its device's type and index. Its Python object ends in one.
_Fields = ctypes.c_int32 * 3
_SIZE = ctypes.sizeof(_Fields)


class _Vector(ctypes.Structure):
    _fields_ = (("begin", ctypes.c_size_t), ("end", ctypes.c_size_t), ("room", ctypes.c_size_t))


def _fields_of(stream: mx.Stream) -> int:
    """Return the C++ fields of a stream. A nanobind instance starts with their offset."""
    return id(stream) + ctypes.c_int32.from_address(id(stream) + object.__basicsize__).value


@functools.cache
def _lister() -> Callable[[], bytes]:
    library = ctypes.PyDLL(mx.__file__)
    try:
        # `operator delete`, which the process may have replaced, as it has `operator new`.
        delete = getattr(ctypes.PyDLL(None), "_ZdlPv", None) or library["_ZdlPv"]
        get_streams = library[GET_STREAMS]
    except AttributeError:
        raise unsupported("it does not list its streams") from None
    get_streams.restype, delete.restype, delete.argtypes = _Vector, None, [ctypes.c_size_t]

    def listed() -> bytes:
        vector = get_streams()
        content = ctypes.string_at(vector.begin, vector.end - vector.begin)
        delete(vector.begin)
        return content

    known = mx.default_stream(mx.cpu)
    if ctypes.string_at(_fields_of(known), _SIZE) not in _each(listed()):
        raise unsupported("its streams are laid out in another way")
    return listed


def _each(content: bytes) -> list[bytes]:
    return [content[start : start + _SIZE] for start in range(0, len(content), _SIZE)]


@functools.cache
def _stream(fields: bytes) -> mx.Stream:
    """Return a stream with these fields. Python cannot construct one, so this fills in a copy."""
    stream = mx.default_stream(mx.cpu)
    ctypes.memmove(_fields_of(stream), fields, _SIZE)
    return stream


def all_streams() -> list[mx.Stream]:
    return list(map(_stream, _each(_lister()())))
