"""Timing two ways to do one thing in alternating rounds."""

import importlib
import os
import statistics
import time
import timeit
from collections.abc import Callable
from typing import NamedTuple

MODEL = os.environ.get("BENCH_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")


class Row(NamedTuple):
    work: str
    ratio: float
    target: float | None
    detail: str


def print_group(group: str) -> None:
    for row in importlib.import_module(f"bench.{group}").rows():
        missed = row.target and round(row.ratio, 2) > row.target
        target = f"{row.target:.2f}x{' (missed)' if missed else ''}" if row.target else ""
        print(f"| {row.work} | {row.ratio:.2f}x | {target} | {row.detail} |", flush=True)


def timed(function: Callable[[], object], steps: int = 1) -> Callable[[], float]:
    def run() -> float:
        start = time.perf_counter()
        function()
        return (time.perf_counter() - start) / steps

    return run


def per_call(statement: str, calls: int = 20_000, **names: object) -> Callable[[], float]:
    timer = timeit.Timer(statement, "import gc; gc.enable()", globals=names)
    return lambda: timer.timeit(calls) / calls


def peak_row(work: str, ours: list[int], theirs: list[int]) -> Row:
    a, b = map(statistics.median, (ours, theirs))
    return Row(work, a / b, 1.0, f"{a / 2**20:.1f} MiB against {b / 2**20:.1f} MiB")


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
    added: bool = False,
) -> Row:
    """The median ratio of two functions that each return their time in seconds."""
    ours(), theirs()
    pairs = [(ours(), theirs()) if i % 2 else (theirs(), ours())[::-1] for i in range(rounds)]
    times = [duration(statistics.median(side)) for side in zip(*pairs, strict=True)]
    more = f": {statistics.median(a - b for a, b in pairs) * 1e6:,.0f} us more" if added else ""
    return Row(
        work, statistics.median(a / b for a, b in pairs), target, " against ".join(times) + more
    )
