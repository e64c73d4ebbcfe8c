"""What is recorded of a single array."""

import math
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TypeVar

from pyarray._base.errors import BadValueError
from pyarray._base.keyed import Record
from pyarray._base.paths import Path, spelled

from .storage import in_files

_PAGE = 16 << 10


def is_oversized(size: float, used: float) -> bool:
    """Whether a buffer is at least half waste, and more than MLX itself would hand out.

    A GPU rounds a request up to pages, and may then reuse a buffer that is a page larger still.
    """
    return size >= 2 * used and (used <= _PAGE or size > (math.ceil(used / _PAGE) + 1) * _PAGE)


@dataclass(slots=True)
class ArrayRecord(Record):
    name: str | None
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    buffer_bytes: int
    pins: int
    pinned_by: tuple[str, ...]
    pending: bool
    shared: bool
    tracked: bool


R = TypeVar("R", bound=ArrayRecord)


def largest(found: list[R], limit: int | None, min_bytes: int) -> list[R]:
    for name, value in (("limit", 0 if limit is None else limit), ("min_bytes", min_bytes)):
        if not hasattr(value, "__index__") or value < 0:
            raise BadValueError(f"{name} must be a whole number, 0 or more, not {value!r}.")
    chosen = [record for record in found if record.buffer_bytes >= min_bytes]
    for key in ("nbytes", "buffer_bytes"):
        chosen.sort(key=attrgetter(key), reverse=True)
    return chosen[:limit]


@dataclass(slots=True)
class HeldArray(ArrayRecord):
    holder: str = field(init=False)
    _path: Path = field(repr=False, compare=False, metadata=in_files("steps"))
    garbage: bool

    def __post_init__(self) -> None:
        self.holder = spelled(self._path)
