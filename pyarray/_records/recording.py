"""A recording's contents, whether it is being made or was read from a file."""

import enum
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from .budgets import BudgetUse, Refusal
from .calls import Call
from .peak import Peak, PeakShares
from .sample import Occasion, Sample
from .sums import Idle
from .timeline import Timeline

_MOST_SAMPLES = 400
# END stands for the last evaluation unless the program had let go of more than this share by then.
_LET_GO = 0.2


class _Dated(Protocol):
    @property
    def ticks(self) -> int: ...


D = TypeVar("D", bound=_Dated)


def add_thinning(samples: list[D], new: D) -> None:
    """Add a sample to the list. A full list keeps its newest samples, and thins the older ones."""
    if len(samples) >= _MOST_SAMPLES:
        half = _MOST_SAMPLES // 2
        gap = (samples[-half].ticks - samples[0].ticks) / (half // 2)
        kept = samples[:1]
        for older in samples[1:-half]:
            if gap > 0 and older.ticks - kept[-1].ticks >= gap:
                kept.append(older)
        samples[:-half] = kept
    samples.append(new)


class RecordingKind(enum.Enum):
    """What decided when a recording took its samples."""

    RUN = enum.auto()
    """The program's own evaluations."""
    STEPS = enum.auto()
    """The steps of `find_leaks`."""
    CLOCK = enum.auto()
    """The clock, in a file of version 1. Its samples have no dates of births and uses."""


@dataclass
class Recording:
    samples: list[Sample] = field(default_factory=list)
    kind: RecordingKind = RecordingKind.RUN
    timeline: Timeline = field(default_factory=Timeline)
    calls: dict[int, Call] = field(default_factory=dict)
    peak: Peak | None = None
    peak_shares: PeakShares | None = None
    idle: list[Idle] = field(default_factory=list)
    budget: BudgetUse | None = None
    refusal: Refusal | None = None
    rank: int | None = None
    notes: list[str] = field(default_factory=list)
    running: bool = False
    """Whether the program is still running. Then an `END` sample shows the present."""

    def time_of(self, sample: Sample) -> float:
        """Return the sample's place on the timeline: its step, or else its seconds."""
        return sample.step if self.kind is RecordingKind.STEPS else sample.seconds

    @property
    def end(self) -> Sample | None:
        return self.samples[-1] if self.samples[-1].occasion == Occasion.END else None

    @property
    def latest_work(self) -> Sample:
        """The sample to show: a running program's latest, or that of the last evaluation."""
        if self.running or not (end := self.end):
            return self.samples[-1]
        earlier = (
            sample
            for sample in reversed(self.samples[:-1])
            if sample.occasion != Occasion.CLOSING
            and not (sample.occasion == Occasion.UNLOAD and sample.evaluations == end.evaluations)
        )
        last = next(earlier, end)
        return end if end.totals.active_bytes >= last.totals.active_bytes * (1 - _LET_GO) else last
