"""Telling the layers that watch when a scope, a sweep or a batch begins and ends."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
Ending = Callable[[Any, dict[str, Any]], None]
"""A listener's callback for the end of an event. It gets the `SweepResult` and any other facts."""

observers: list[Callable[[str, str | None], Ending | None]] = []


def begin(kind: str, name: str | None) -> list[Ending]:
    return [ending for observe in observers.copy() if (ending := observe(kind, name))]


def end(endings: list[Ending], result: T, facts: dict[str, Any] | None = None) -> T:
    for ending in endings:
        ending(result, facts or {})
    return result
