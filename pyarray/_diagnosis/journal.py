"""A recording on disk: one JSON object a line, appended as the program goes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from pyarray._inspection import storage
from pyarray._inspection.sample import Occasion, Sample
from pyarray._inspection.stacks import Call
from pyarray._peaks.records import Peak, PeakShares

from .timeline import Entry, Mark, Point, Span, Timeline

_MAX_SAMPLES = 400


class _Unread(NamedTuple):
    """A sample's JSON. Most of a long recording's samples are dropped before they are built."""

    ticks: int
    data: object


S = TypeVar("S", Sample, _Unread)


class Samples(list[S]):
    """Keeps the newest samples, and ever fewer of the older ones."""

    def add(self, sample: S) -> None:
        if len(self) >= _MAX_SAMPLES:
            half = _MAX_SAMPLES // 2
            gap = ((self[-half].ticks or 0) - (self[0].ticks or 0)) / (half // 2)
            kept = self[:1]
            for older in self[1:-half]:
                if gap > 0 and (older.ticks or 0) - (kept[-1].ticks or 0) >= gap:
                    kept.append(older)
            self[:-half] = kept
        self.append(sample)


def entries(line: dict[str, Any]) -> Iterator[Entry]:
    """What the line adds to a timeline. A kind of line that is not known here adds nothing."""
    if "sample" in line:
        yield storage.build(Point, line["sample"])
    elif "mark" in line:
        yield storage.build(Mark, line)
    elif "scope" in line:
        yield storage.build(Span, line)


@dataclass
class _Clock:
    seconds: float
    ticks: int | None

    def read(self) -> int:
        """Version 1 has only seconds."""
        return round(self.seconds * 1e6) if self.ticks is None else self.ticks


@dataclass
class _Activity:
    """What version 1 says of the time since the sample before."""

    worked: bool
    released: bool


@dataclass
class _Calls:
    calls: list[Call]


@dataclass
class _PeakLine:
    peak: Peak | None
    peak_shares: PeakShares | None


class Recording(NamedTuple):
    samples: list[Sample]
    timeline: Timeline
    calls: dict[int, Call]
    peak: Peak | None
    peak_shares: PeakShares | None


def read(lines: Iterable[dict[str, Any]], version: int) -> Recording:
    unread, timeline, peak_line = Samples[_Unread](), Timeline(), {}
    calls: dict[int, Call] = {}
    for line in lines:
        if "peak" in line:
            peak_line = line
        if "calls" in line:
            calls |= {call.number: call for call in storage.build(_Calls, line).calls}
        for entry in entries(line):
            timeline.add(entry)
            if isinstance(entry, Point):
                unread.add(_Unread(storage.build(_Clock, line["sample"]).read(), line["sample"]))
    if not unread:
        raise ValueError("the recording ended before its first sample")
    samples = [replace(storage.build(Sample, data), ticks=ticks) for ticks, data in unread]
    if version == 1:
        samples = _from_version_1(samples, [storage.build(_Activity, data) for _, data in unread])
    last = storage.build(_PeakLine, peak_line)
    return Recording(samples, timeline, calls, last.peak, last.peak_shares)


def _from_version_1(samples: list[Sample], activity: list[_Activity]) -> list[Sample]:
    """It sampled by the clock, also while the program was idle, and while it let go at its end."""
    active = [sample.totals.active_bytes for sample in samples]
    last = max((i for i, since in enumerate(activity) if since.worked), default=0)
    end = last if last and activity[last].released and active[last] < active[last - 1] else last + 1
    while end < len(samples) and active[end] >= active[end - 1]:
        end += 1
    for idle in samples[last + 1 : end]:
        idle.ticks = samples[last].ticks  # Nothing can grow then, so that time is no plateau.
    return [*samples[:end], replace(samples[-1], occasion=Occasion.END)]
