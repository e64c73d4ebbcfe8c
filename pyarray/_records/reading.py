"""Reading a recording: one JSON object a line, appended as the program goes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from . import storage
from .budgets import BudgetUse, Refusal
from .calls import Call
from .peak import Peak, PeakShares
from .recording import Recording, RecordingKind, add_thinning
from .sample import Sample
from .sums import Idle
from .timeline import Entry, Mark, Point, Span, StepPeak
from .upgrades import Upgrader, from_version_1, ticks_of


class _Unread(NamedTuple):
    """A sample's JSON, not yet built. Most samples of a long recording are dropped unbuilt."""

    ticks: int
    data: object


def entries(line: dict[str, Any]) -> Iterator[Entry]:
    """Yield what a line of the file adds to the timeline. An unknown kind of line adds nothing."""
    if "sample" in line:
        yield storage.build(Point, line["sample"], Upgrader().upgrade)
    elif "mark" in line:
        yield storage.build(Mark, line)
    elif "scope" in line:
        yield storage.build(Span, line)
    elif "step_peak" in line:
        yield storage.build(StepPeak, line)


@dataclass
class _Calls:
    calls: list[Call]


@dataclass
class _Facts:
    """The header's values, and the values of the kinds of line of which only the last counts."""

    version: int
    rank: int | None
    peak: Peak | None
    peak_shares: PeakShares | None
    idle: list[Idle] | None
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
                add_thinning(unread, _Unread(ticks_of(line["sample"]), line["sample"]))
    if not unread:
        raise ValueError("the recording ended before its first sample")
    upgrade = Upgrader().upgrade
    samples = [replace(storage.build(Sample, data, upgrade), ticks=ticks) for ticks, data in unread]
    facts = storage.build(_Facts, latest | header, upgrade)
    if facts.version == 1:
        recording.kind = RecordingKind.CLOCK
        samples = from_version_1(samples, (data for _, data in unread))
    recording.samples, recording.rank, recording.idle = samples, facts.rank, facts.idle or []
    recording.peak, recording.peak_shares = facts.peak, facts.peak_shares
    recording.budget, recording.refusal = facts.budget, facts.refusal
    return recording
