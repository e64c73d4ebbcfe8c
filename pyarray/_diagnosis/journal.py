"""A recording on disk: one JSON object a line, appended as the program goes."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pyarray._base import ranks
from pyarray._inspection import storage
from pyarray._inspection.sample import Sample

from .timeline import Entry, Mark, Point, Span, Timeline

_MAX_SAMPLES = 400


class _Unread(NamedTuple):
    """A sample's JSON. Most of a long recording's samples are dropped before they are built."""

    seconds: float
    data: object


S = TypeVar("S", Sample, _Unread)


class Samples(list[S]):
    """Keeps the newest samples, and ever fewer of the older ones."""

    def add(self, sample: S) -> None:
        if len(self) >= _MAX_SAMPLES:
            half = _MAX_SAMPLES // 2
            gap = (self[-half].seconds - self[0].seconds) / (half // 2)
            kept = self[:1]
            for older in self[1:-half]:
                if gap > 0 and older.seconds - kept[-1].seconds >= gap:
                    kept.append(older)
            self[:-half] = kept
        self.append(sample)


def _for_this_rank(path: storage.FilePath) -> storage.FilePath:
    """`run.rank1.jsonl` for `run.jsonl`, unless the program has put its rank in the name."""
    rank, name = ranks.rank(), Path(path).name
    if rank is None or re.search(rf"(?<!\d)0*{rank}(?!\d)", name):
        return path
    return ranked(path, rank)


def ranked(path: storage.FilePath, rank: object) -> Path:
    return Path(path).with_stem(f"{Path(path).stem}.rank{rank}")


class Writer:
    """A failure to write never breaks the program that is being recorded."""

    def __init__(self, path: storage.FilePath) -> None:
        self._file = open(_for_this_rank(path), "ab", buffering=0)  # noqa: SIM115
        self._written, header = 0, storage.header("recording") | ranks.tag()
        # An earlier recording goes only once the disk has shown that it takes more.
        if earlier := os.fstat(self._file.fileno()).st_size:
            self.write(header)
            os.truncate(self._file.name, earlier if self._file.closed else 0)
        self.write(header)

    def write(self, entry: object, *, optional: bool = False) -> None:
        line = storage.dumps(entry).encode() + b"\n"
        if self._file.closed or (optional and self._written > storage.MAX_BYTES // 4):
            return
        try:
            self._written += len(line)
            if self._written > storage.MAX_BYTES:
                raise OSError("it has reached the largest size that pyarray reads")
            if self._file.write(line) != len(line):
                raise OSError("the disk is full")
        except OSError as error:
            self.close()
            with suppress(Warning):
                warnings.warn(
                    f"pyarray stopped writing {self._file.name!r}: {error}.", stacklevel=2
                )

    def close(self) -> None:
        self._file.close()


def entries(line: dict[str, Any]) -> Iterator[Entry]:
    """What the line adds to a timeline. A kind of line that is not known here adds nothing."""
    if "sample" in line:
        yield storage.build(Point, line["sample"])
    elif "mark" in line:
        yield storage.build(Mark, line)
    elif "scope" in line:
        yield storage.build(Span, line)


def read(lines: Iterable[dict[str, Any]]) -> tuple[list[Sample], Timeline]:
    samples, timeline = Samples[_Unread](), Timeline()
    for line in lines:
        for entry in entries(line):
            timeline.add(entry)
            if isinstance(entry, Point):
                samples.add(_Unread(entry.seconds, line["sample"]))
    if not samples:
        raise ValueError("the recording ended before its first sample")
    return [storage.build(Sample, sample.data) for sample in samples], timeline
