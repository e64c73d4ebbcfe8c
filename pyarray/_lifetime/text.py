"""Sizes, shapes and users' names as people read them."""

import mlx.core as mx


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(size) < 1023.95 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


class Bytes(int):
    """A number to JSON and to `str`, and a size such as `54.0 MiB` to a console."""

    __slots__ = ()
    __str__ = int.__repr__

    def __repr__(self) -> str:
        return format_bytes(self)


def dtype_name(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]


def format_shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def printable(text: str) -> str:
    """Escape what a terminal would act on instead of showing."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
