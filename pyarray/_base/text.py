"""Sizes, shapes and users' names as people read them."""

import re
import reprlib
from fractions import Fraction

from .errors import BadValueError

ONLY_SCALARS = 1 << 10
"""Fewer bytes than this may be only MLX's random state and a few scalars, and are not reported."""


def format_bytes(size: float, signed: bool = False) -> str:
    sign = "+" if signed and size > 0 else ""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(size) < 1023.95 or unit == "TiB":
            break
        size /= 1024
    return f"{sign}{size:.0f} B" if unit == "B" else f"{sign}{size:.1f} {unit}"


def counted(number: int, noun: str, signed: bool = False) -> str:
    amount = f"{number:+,}" if signed else f"{number:,}"
    return f"{amount} {noun}" if abs(number) == 1 else f"{amount} {noun}s"


def rounded_up(size: int) -> int:
    """Return the next size that `format_bytes` shows exactly, so that it can be typed back in."""
    shown = parse_bytes(format_bytes(size))
    tenth = 1024 ** ((size.bit_length() - 1) // 10) // 10
    return shown if shown >= size else parse_bytes(format_bytes(shown + tenth))


class Bytes(int):
    """A size in bytes. JSON and `str` show it as a number, and a console as `54.0 MiB`."""

    __slots__ = ()
    __str__ = int.__repr__

    def __repr__(self) -> str:
        return format_bytes(self)


def format_shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def printable(text: str) -> str:
    """Escape what a terminal would act on instead of showing."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def parse_bytes(size: object) -> int:
    """Return the bytes in a number, or in text such as `8 GiB` or `512mb`. MB is 10^6."""
    shown = "A number that large" if isinstance(size, int) and abs(size) >> 70 else None
    text = "" if shown else str(size).strip().lower()
    match = re.fullmatch(r"(\d{1,20}\.?\d{0,20}|\.\d{1,20})\s{0,20}([a-z]{0,3})", text)
    if not match or match[2] not in _UNITS:
        raise BadValueError(
            f"{shown or reprlib.repr(size)} is not a size. Give a number of bytes, or text such as "
            "'64 MiB' or '1.5 GB'."
        )
    return int(Fraction(match[1]) * _UNITS[match[2]])
