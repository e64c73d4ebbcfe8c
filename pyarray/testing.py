"""Leak checks for users' own tests."""

from collections.abc import Callable

from pyarray._diagnosis.leaks import Ignore, find_leaks

__all__ = ["assert_no_leaks"]


def assert_no_leaks(
    step: Callable[[], object], steps: int = 16, warmup: int = 4, *, ignore: Ignore = ()
) -> None:
    """Run `find_leaks`, and raise an `AssertionError` that prints any findings."""
    __tracebackhide__ = True
    report = find_leaks(step, steps, warmup, ignore=ignore)
    if report.findings:
        raise AssertionError(f"MLX memory grows with each step.\n\n{report}")
