"""Timing two ways to do one thing in alternating rounds."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Row(NamedTuple):
    work: str
    ratio: float
    target: float | None
    detail: str


def timed(function: Callable[[], object]) -> Callable[[], float]:
    def run() -> float:
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    return run


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e3), ("us", 1e6)):
        if seconds * scale >= 1 or unit == "us":
            return f"{seconds * scale:.3g} {unit}"


def compare(
    work: str,
    ours: Callable[[], float],
    theirs: Callable[[], float],
    target: float | None,
    rounds: int = 21,
) -> Row:
    """The median ratio of two functions that each return their time in seconds."""
    ours(), theirs()
    pairs = [(ours(), theirs()) if i % 2 else (theirs(), ours())[::-1] for i in range(rounds)]
    times = [duration(statistics.median(side)) for side in zip(*pairs, strict=True)]
    return Row(work, statistics.median(a / b for a, b in pairs), target, " against ".join(times))
