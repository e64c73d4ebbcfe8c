"""Reading the files that a command is given."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from pyarray._diagnosis import recording
from pyarray._diagnosis.report import LeakReport
from pyarray._diagnosis.rules import diagnose
from pyarray._diagnosis.timeline import Entry
from pyarray._inspection import storage
from pyarray._inspection.sample import Sample
from pyarray._inspection.snapshot import Diff, Snapshot, difference


@contextmanager
def _warning_briefly() -> Iterator[None]:
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    for warning in caught:
        print(f"pyarray: warning: {warning.message}", file=sys.stderr)


def read(path: str, ignore: Iterable[str] = ()) -> Snapshot | LeakReport:
    with _warning_briefly(), storage.reading(path) as (kind, data, lines):
        if kind == "snapshot":
            return storage.build(Snapshot, data)
        samples, timeline = recording.read(lines)
    return diagnose(samples, timeline, ignore)


def timeline_of(path: str) -> Iterator[Entry]:
    """Every entry of a recording, with none thinned out."""
    with _warning_briefly(), storage.reading(path) as (kind, _, lines):
        if kind != "recording":
            raise ValueError("a snapshot has no timeline. Record one with `pyarray run -o FILE`")
        for line in lines:
            yield from recording.entries(line)


def change(earlier: Snapshot | LeakReport, later: Snapshot | LeakReport) -> Diff:
    """A recording stands for its last use of MLX."""
    before, after = (
        content if isinstance(content, Snapshot) else Sample(content.totals, content._groups)
        for content in (earlier, later)
    )
    return difference(after, before)
