"""The pytest markers `no_array_leaks` and `limit_array_memory`."""

import threading
from collections.abc import Callable, Generator
from typing import Any

import mlx.core as mx
import pytest

from pyarray._base.text import format_bytes, parse_bytes
from pyarray._diagnosis.leaks import find_leaks
from pyarray._diagnosis.report import names_any
from pyarray._holders import threads
from pyarray._inspection.snapshot import snapshot, take

_POLL = 0.0002


def pytest_configure(config: pytest.Config) -> None:
    for marker in (
        "no_array_leaks(steps=16, warmup=4, ignore=()): repeat the test; fail if MLX memory grows",
        "limit_array_memory(size, ignore=()): fail if MLX's active memory rises by more than this",
    ):
        config.addinivalue_line("markers", marker)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: Any) -> Generator[None, None, None]:
    original = item.runtest
    for name, wrap in (("limit_array_memory", _limited), ("no_array_leaks", _repeated)):
        if marker := item.get_closest_marker(name):
            item.runtest = wrap(item.runtest, *marker.args, **marker.kwargs)
    try:
        yield
    finally:
        if item.runtest != original:
            del item.runtest


def _repeated(test: Callable[[], None], *args: Any, **options: Any) -> Callable[[], None]:
    def run() -> None:
        calls = 0

        def step() -> None:
            nonlocal calls
            calls += 1
            test()

        try:
            report = find_leaks(step, *args, **options)
        except Exception as error:
            if calls > 1:
                error.add_note(
                    f"This was call {calls}: no_array_leaks repeats a test with the same fixtures. "
                    "If it cannot be repeated, give the part that can to assert_no_leaks."
                )
            raise
        if report.findings:
            pytest.fail(f"MLX memory grows each time this test runs.\n\n{report}", pytrace=False)

    return run


class _HighWater:
    """Polls active memory, since MLX's peak counter is the user's and is not ours to reset."""

    def __init__(self, limit: int) -> None:
        self.before = self.over = snapshot()
        self.highest = self.before.totals.active_bytes
        self.done = threading.Event()
        self._look_at = self.highest + limit

    def poll(self) -> None:
        while not self.done.wait(_POLL):
            self.highest = max(self.highest, active := mx.get_active_memory())
            if active > self._look_at:
                self._look_at = active + (active - self.before.totals.active_bytes) // 2
                self.over = take(in_flight=True)


def _limited(test: Callable[[], None], size: object, ignore: Any = ()) -> Callable[[], None]:
    limit, patterns = parse_bytes(size), [ignore] if isinstance(ignore, str) else list(ignore)

    def run() -> None:
        water = _HighWater(limit)
        threads.start_observer(water.poll)
        try:
            test()
        finally:
            water.done.set()
        changes = [snapshot() - water.before, water.over - water.before]
        start, end = water.before.totals, changes[0].totals
        new_peak = start.peak_bytes + end.peak_bytes if end.peak_bytes > 0 else 0
        used = max(end.active_bytes, max(water.highest, new_peak) - start.active_bytes)
        used -= max(
            sum(max(0, row.bytes) for row in change.holders if names_any(patterns, row.holder))
            for change in changes
        )
        if used > limit:
            largest = max(changes, key=lambda change: change.totals.active_bytes)
            pytest.fail(
                f"MLX's active memory rose by {format_bytes(used)}, over the limit of "
                f"{format_bytes(limit)}. At the highest point that was looked at:\n\n{largest}",
                pytrace=False,
            )

    return run
