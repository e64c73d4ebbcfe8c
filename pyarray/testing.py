"""Leak checks for users' own tests."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from pyarray._model import loader
from pyarray._recording.find_leaks import UNREAD_GRAPHS, Ignore, find_leaks
from pyarray._testing.released import Release

__all__ = ["assert_no_leaks", "assert_released"]


def assert_no_leaks(
    step: Callable[[], object], steps: int = 16, warmup: int = 4, *, ignore: Ignore = ()
) -> None:
    """Run `find_leaks`, and raise an `AssertionError` that prints any findings."""
    __tracebackhide__ = True
    loader.warn_if_missing(UNREAD_GRAPHS)
    report = find_leaks(step, steps, warmup, ignore=ignore)
    if report.findings:
        raise AssertionError(f"MLX memory grows with each step.\n\n{report}")


def assert_released(*objs: object) -> AbstractContextManager[None]:
    """A `with` block by whose end the memory of the arrays under `objs` must be back.

    It keeps no reference to them. Its `AssertionError` says what stayed, and who holds that.
    """
    loader.warn_if_missing("a pending graph that keeps memory cannot be named")
    return Release(objs)
