"""Reading a recording: one JSON object a line, appended as the program goes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from . import storage
from .budgets import BudgetUse, Refusal
from .calls import Call
from .peak import Peak, PeakShares
from .recording import Recording, add_thinning
from .sample import Occasion, Sample
from .sums import HolderAtSite
from .timeline import Entry, Mark, Point, Span


class _Unread(NamedTuple):
    """A sample's JSON. Most of a long recording's are dropped before they are built."""

    ticks: int
    data: object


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
class _Facts:
    """Those of the header, and those of which the last line holds."""

    version: int
    rank: int | None
    peak: Peak | None
    peak_shares: PeakShares | None
    idle: list[HolderAtSite] | None
    budget: BudgetUse | None
    refusal: Refusal | None


def read(header: dict[str, Any], lines: Iterable[dict[str, Any]]) -> Recording:
    recording, unread, latest = Recording(), list[_Unread](), dict[str, Any]()
    for line in lines:
        if line.keys() & {"peak", "idle", "budget"}:
            latest |= line
        if "calls" in line:
            recording.calls |= {call.number: call for call in storage.build(_Calls, line).calls}
        for entry in entries(line):
            recording.timeline.add(entry)
            if isinstance(entry, Point):
                ticks = storage.build(_Clock, line["sample"]).read()
                add_thinning(unread, _Unread(ticks, line["sample"]))
    if not unread:
        raise ValueError("the recording ended before its first sample")
    facts = storage.build(_Facts, latest | header)
    samples = [replace(storage.build(Sample, data), ticks=ticks) for ticks, data in unread]
    if facts.version == 1:
        samples = _from_version_1(samples, [storage.build(_Activity, data) for _, data in unread])
    recording.samples, recording.rank, recording.idle = samples, facts.rank, facts.idle or []
    recording.peak, recording.peak_shares = facts.peak, facts.peak_shares
    recording.budget, recording.refusal = facts.budget, facts.refusal
    return recording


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
