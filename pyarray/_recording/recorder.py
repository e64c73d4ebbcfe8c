"""`record` and `mark`: recording a block of the user's own code."""

from collections.abc import Iterable
from functools import partial
from typing import Self

from pyarray._base import forks
from pyarray._base.files import FilePath
from pyarray._diagnosis.report import LeakReport
from pyarray._records.writer import Writer

from . import run_driver
from .run_driver import RunDriver


class Recorder:
    """The `with` block that `record()` returns."""

    report: LeakReport
    """The findings, once the block has ended."""

    def __init__(self, path: FilePath | None, ignore: list[str], *, redact: bool) -> None:
        self._path, self._ignore, self._redact = path, ignore, redact

    def __enter__(self) -> Self:
        writer = None if self._path is None else Writer(self._path)
        notes = partial(forks.notes, forks.started())
        self._driver = RunDriver(writer, self._ignore, notes, redact=self._redact)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._driver.finish()
        self.report = self._driver.report()


def record(
    path: FilePath | None = None, *, ignore: str | Iterable[str] = (), redact: bool = False
) -> Recorder:
    """Return a `with` block whose memory is sampled, and appended to `path` as it goes.

    Afterwards `.report` has the findings, less the kinds and holder paths in `ignore`. `redact`
    leaves dict keys and source lines out of both.
    """
    return Recorder(path, [ignore] if isinstance(ignore, str) else list(ignore), redact=redact)


def mark(label: str = "") -> None:
    """Mark the end of a step in the recording. Does nothing if there is none."""
    for driver in run_driver.running:
        driver.mark(str(label))
