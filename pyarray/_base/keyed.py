"""Results that are plain data."""

from collections.abc import Iterable
from typing import Any, ClassVar


class Record:
    """Lets a dataclass be read by key too, as in `dict(record)` and `**record`."""

    __slots__ = ()
    __match_args__: ClassVar[tuple[str, ...]]

    def keys(self) -> Iterable[str]:
        return self.__match_args__

    def __getitem__(self, key: str) -> Any:
        if key not in self.__match_args__:
            raise KeyError(key)
        return getattr(self, key)
