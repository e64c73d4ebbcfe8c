"""What the pytest markers do. Each wraps a test."""

from collections.abc import Callable
from typing import Any

import pytest

from pyarray._base.paths import spelled
from pyarray._base.text import format_bytes, parse_bytes
from pyarray._diagnosis.report import names_any
from pyarray._holders import in_flight
from pyarray._model import loader
from pyarray._recording.find_leaks import UNREAD_GRAPHS, find_leaks
from pyarray._recording.recorder import record
from pyarray._records.sample import Sample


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


def limit_array_memory(
    test: Callable[[], None], size: object, ignore: Any = ()
) -> Callable[[], None]:
    limit, patterns = parse_bytes(size), [ignore] if isinstance(ignore, str) else list(ignore)

    def ignored(sample: Sample) -> int:
        return sum(
            row.buffer_bytes for row in sample.rows if names_any(patterns, spelled(row.path))
        )

    def run() -> None:
        loader.warn_if_missing("temporaries that stay below an earlier peak are left out")
        in_flight.wait()
        with record(ignore=patterns) as recorder:
            test()
        report = recorder.report
        start, *_, end = samples = report._recording.samples
        # MLX's peak counter is the user's, and is not ours to reset.
        counted = end.totals.peak_bytes if end.totals.peak_bytes > start.totals.peak_bytes else 0
        highest = max(counted, end.totals.active_bytes, report.peak.bytes if report.peak else 0)
        used = highest - start.totals.active_bytes - (max(map(ignored, samples)) - ignored(start))
        if used > limit:
            pytest.fail(
                f"MLX's active memory rose by {format_bytes(used)}, over the limit of "
                f"{format_bytes(limit)}.\n\n{report}",
                pytrace=False,
            )

    return run
