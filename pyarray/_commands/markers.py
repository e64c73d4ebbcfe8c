"""What the pytest markers do. Each wraps a test."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import pytest

from pyarray._base.text import format_bytes, parse_bytes
from pyarray._cpython.locking import lock
from pyarray._diagnosis.leaks import UNREAD_GRAPHS, find_leaks
from pyarray._diagnosis.report import names_any
from pyarray._inspection.snapshot import snapshot, take
from pyarray._native import probe
from pyarray._native.model import loader
from pyarray._peaks.gauge import Gauge


def no_array_leaks(test: Callable[[], None], *args: Any, **options: Any) -> Callable[[], None]:
    def run() -> None:
        loader.warn_if_missing(UNREAD_GRAPHS)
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
    """Gauges each evaluation, since MLX's peak counter is the user's and is not ours to reset."""

    def __init__(self, limit: int) -> None:
        self.before = self.over = snapshot()
        self.highest = self.before.totals.active_bytes
        self._model, self._look_at = loader.load_if_possible(), self.highest + limit

    def gauge(self, arrays: list[mx.array], may_be_ignored: bool) -> Callable[[bool], None]:
        return partial(self._after, Gauge(self._model, arrays))

    def _after(self, gauge: Gauge, succeeded: bool) -> None:
        active, peak = mx.get_active_memory(), gauge.peak_above(self.highest) if succeeded else None
        self.highest = max(self.highest, active, peak or 0)
        # Under the lock, pyarray is halfway through something.
        if active > self._look_at and not lock._is_owned():  # type: ignore[attr-defined]
            self._look_at = active + (active - self.before.totals.active_bytes) // 2
            self.over = take(in_flight=probe.in_flight())


def limit_array_memory(
    test: Callable[[], None], size: object, ignore: Any = ()
) -> Callable[[], None]:
    limit, patterns = parse_bytes(size), [ignore] if isinstance(ignore, str) else list(ignore)

    def run() -> None:
        loader.warn_if_missing("temporaries that stay below an earlier peak are left out")
        water = _HighWater(limit)
        probe.make_ready()
        try:
            probe.watch(water, before=water.gauge)
            test()
        finally:
            probe.unwatch(water)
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
