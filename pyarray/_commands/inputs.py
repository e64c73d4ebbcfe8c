"""Reading the files that a command is given."""

import glob
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pyarray._base.errors import BadValueError
from pyarray._base.files import FilePath
from pyarray._diagnosis.cluster import Cluster
from pyarray._diagnosis.comparison import Comparison, compare
from pyarray._diagnosis.judge import judge
from pyarray._diagnosis.report import LeakReport
from pyarray._diagnosis.snapshot import Snapshot, from_json
from pyarray._records import reading, storage, writer
from pyarray._records.recording import Recording
from pyarray._records.timeline import Entry

_NO_TIMELINE = "a snapshot has no timeline. Record one with `pyarray run -o FILE`"


@contextmanager
def _warning_briefly() -> Iterator[None]:
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    for warning in caught:
        print(f"pyarray: warning: {warning.message}", file=sys.stderr)


def read(path: str, ignore: Iterable[str] = ()) -> Snapshot | LeakReport:
    with _warning_briefly(), storage.reading(path) as (kind, data, lines):
        if kind == "snapshot":
            return from_json(data)
        return judge(reading.read(data, lines), ignore)


def unfinished(path: FilePath) -> Recording:
    """Read the recording of a program that is still running, and may be writing a line."""
    with (
        warnings.catch_warnings(action="ignore"),
        storage.reading(path) as (kind, header, lines),
    ):
        if kind != "recording":
            raise ValueError(_NO_TIMELINE)
        return reading.read(header, lines)


def expand(paths: list[str]) -> list[str]:
    """Return the paths, with a distributed run's name replaced by each rank's file."""
    found = []
    for path in paths:
        absent = Path(path).name and not os.path.exists(path)
        ranks = sorted(glob.glob(str(writer.ranked(glob.escape(path), "*")))) if absent else []
        found += ranks or [path]
    return found


def read_all(paths: list[str], ignore: list[str]) -> Snapshot | LeakReport | Cluster | Comparison:
    return combined([read(path, ignore) for path in paths])


def combined(contents: list[Snapshot | LeakReport]) -> Snapshot | LeakReport | Cluster | Comparison:
    """Return what to show for these files: one file, all ranks of a run, or a comparison of two."""
    ranks = {c.rank: c for c in contents if isinstance(c, LeakReport) and c.rank is not None}
    if len(contents) == 1:
        return contents[0]
    if len(ranks) == len(contents):
        return Cluster.of(list(ranks.values()))
    if len(contents) == 2:
        return compare(*contents)
    raise BadValueError(
        "Name one file, one recording for each rank, or an earlier and a later file."
    )


def timeline_of(path: str) -> Iterator[Entry]:
    """Return every entry on a recording's timeline, with none thinned out."""
    with _warning_briefly(), storage.reading(path) as (kind, _, lines):
        if kind != "recording":
            raise ValueError(_NO_TIMELINE)
        for line in lines:
            yield from reading.entries(line)
