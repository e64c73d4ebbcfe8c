"""The pytest markers `no_array_leaks` and `limit_array_memory`."""

import threading
from collections.abc import Callable, Generator
from typing import Any

import mlx.core as mx
import pytest

from pyarray._diagnosis.leaks import find_leaks
from pyarray._diagnosis.report import names_any
from pyarray._inspection.snapshot import snapshot, take
from pyarray._lifetime import threads
from pyarray._lifetime.text import format_bytes, parse_bytes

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


def _limited(test: Callable[[], None], size: object, ignore: Any = ()) -> Callable[[], None]:
    limit = parse_bytes(size)

    def run() -> None:
        before, peak, done = snapshot(), mx.get_peak_memory(), threading.Event()
        highest, worst = before.totals.active_bytes, before

        def poll() -> None:
            # The peak counter belongs to the user, and shows nothing below an earlier peak.
            nonlocal highest, worst
            while not done.wait(_POLL):
                highest = max(highest, mx.get_active_memory())
                if mx.get_active_memory() - worst.totals.active_bytes > (
                    limit if worst is before else limit / 4
                ):
                    worst = take()

        threads.start_observer(poll)
        try:
            test()
        finally:
            done.set()
        after = snapshot()
        highest = max(
            highest,
            after.totals.active_bytes,
            after.totals.peak_bytes * (after.totals.peak_bytes > peak),
        )
        growth = max(worst, after, key=lambda s: s.totals.active_bytes) - before
        patterns = [ignore] if isinstance(ignore, str) else list(ignore)
        allowed = sum(
            max(0, row.bytes) for row in growth.holders if names_any(patterns, row.holder)
        )
        if (used := highest - before.totals.active_bytes - allowed) > limit:
            pytest.fail(
                f"MLX's active memory rose by {format_bytes(used)}, over the limit of "
                f"{format_bytes(limit)}. At the highest point that was looked at:\n\n{growth}",
                pytrace=False,
            )

    return run
