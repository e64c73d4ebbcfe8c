"""Telling the layers that watch when a scope or a sweep begins and ends."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
Ending = Callable[[Any], None]
"""Called with the `SweepResult`."""

observers: list[Callable[[str, str | None], Ending | None]] = []


def begin(kind: str, name: str | None) -> list[Ending]:
    return [ending for observe in observers.copy() if (ending := observe(kind, name))]


def end(endings: list[Ending], result: T) -> T:
    for ending in endings:
        ending(result)
    return result
