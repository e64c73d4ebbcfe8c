"""What arrays and holders are called, and their pins. The probe knows who owns each array."""

from typing import NamedTuple

import mlx.core as mx

from pyarray._base.errors import BadTypeError
from pyarray._base.weak import Table


class Pin(NamedTuple):
    times: int
    site: str
    kept: object = None
    """The pinned holder itself, if nothing else would keep it alive."""


names: Table[str] = Table()
tracked_holders: Table[str] = Table()
pins: Table[Pin] = Table()
postponed: Table[bool] = Table()
"""The arrays that a budget has left pending, since the program would not read them."""


def set_name(array: mx.array, name: str | None) -> None:
    names.set(array, check_name(name))


def check_name(name: str | None) -> str | None:
    if name is not None and not isinstance(name, str):
        raise BadTypeError(f"A name is a str or None, not {type(name).__name__}.")
    return name


def pin_count(obj: object) -> int:
    found = pins.get(obj)
    return found.times if found else 0
