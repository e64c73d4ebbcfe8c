"""The base of results that can be read by attribute or by key."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any


class Record:
    """Lets a dataclass's public fields be read by key too, as in `dict(record)` and `**record`."""

    __slots__ = ()

    def keys(self) -> Iterable[str]:
        cls: Any = type(self)
        return _public_names(cls)

    def __getitem__(self, key: str) -> Any:
        if key not in self.keys():
            raise KeyError(key)
        return getattr(self, key)


@functools.cache
def _public_names(cls: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls) if field.name[0] != "_")
