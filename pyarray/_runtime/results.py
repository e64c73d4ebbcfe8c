"""The results and statuses that a runtime hands out."""

import asyncio
from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from pyarray._base.keyed import Record


@dataclass(frozen=True, slots=True)
class Timings(Record):
    """How long a run took, in seconds. The total includes the wait in the queue."""

    inference: float
    readback: float
    total: float


@dataclass(frozen=True, slots=True)
class Result:
    outputs: dict[str, Any]
    """The outputs by name, as NumPy arrays that own their data."""
    timings: Timings
    tag: object


@dataclass(frozen=True, slots=True)
class Status(Record):
    session: str
    state: str
    progress: float
    """How far one load, run or disposal has come, from 0 to 1."""
    tag: object


PROGRESS = {
    "loading": 0.0,
    "ready": 1.0,
    "queued": 0.0,
    "running": 0.1,
    "reading": 0.9,
    "complete": 1.0,
    "failed": 1.0,
    "disposing": 0.0,
    "disposed": 1.0,
}


class Pending(Future[Result]):
    def __await__(self) -> Generator[Any, None, Result]:
        return asyncio.wrap_future(self).__await__()
