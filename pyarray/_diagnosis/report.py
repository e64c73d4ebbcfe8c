"""Findings, and the report that prints them."""

import enum
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from pyarray._base.text import printable
from pyarray._base.views import Plotted, Shown
from pyarray._base.wrapping import fitted
from pyarray._inspection import wording
from pyarray._inspection.census import Record
from pyarray._inspection.sample import Group, Held, Holder, Memory, Sample
from pyarray._inspection.stacks import Call
from pyarray._peaks.records import Peak, PeakShares

from .timeline import Timeline


class LeakKind(enum.StrEnum):
    BUFFER_CACHE = enum.auto()
    PENDING_GRAPH = enum.auto()
    COMPILE_RETRACE = enum.auto()
    COMPILE_CAPTURE = enum.auto()
    OVERSIZED_VIEW = enum.auto()
    DTYPE_PROMOTION = enum.auto()
    REFERENCE_CYCLE = enum.auto()
    HELD_EXCEPTION = enum.auto()
    SUSPENDED_FRAME = enum.auto()
    NUMPY_VIEW = enum.auto()
    IDLE_THREAD = enum.auto()
    NOTEBOOK_HISTORY = enum.auto()
    GROWING_CONTAINER = enum.auto()
    UNEXPLAINED = enum.auto()


@dataclass(slots=True, repr=False)
class Finding(Record, Shown):
    kind: LeakKind
    holder: str | None
    site: str | None
    bytes: int
    """The growth over the whole time watched."""
    detail: str
    fix: str
    bytes_per_step: float | None = None
    """None for a run with no marks."""
    period: str = ""
    _stack: int | None = field(default=None, compare=False, kw_only=True)
    """The number of the call that `site` stands for."""

    @property
    def _growth(self) -> str:
        amount = wording.size(self.bytes_per_step or self.bytes, signed=True)
        return amount if self.bytes_per_step is None else f"{amount} a step"

    @property
    def _facts(self) -> list[tuple[str, str]]:
        if self.holder:
            facts = [("held by", f"{self.holder} ({self.detail})")]
        else:
            facts = [("seen as", self.detail)]
        if self.site:
            facts.append(("made at", self.site))
        return [*facts, ("fix", self.fix)]

    def __repr__(self) -> str:
        lines = [f"  {label:<7}  {printable(text)}" for label, text in self._facts]
        return fitted(f"{self.kind}  {self._growth}, {self.period}", *lines)

    def matches(self, patterns: Sequence[str]) -> bool:
        return self.kind in (p.strip().lower() for p in patterns) or names_any(
            patterns, self.holder or ""
        )


def names_any(patterns: Sequence[str], holder: str) -> bool:
    """Whether a pattern matches whole names in the holder's path. `*` matches anything."""
    starred = (re.sub(r"\[\d+\]", "[*]", pattern.strip()) for pattern in patterns)
    regexes = (re.escape(pattern).replace(r"\*", ".*") for pattern in starred if pattern)
    return any(re.search(rf"(?<!\w){regex}(?!\w)", holder) for regex in regexes)


@dataclass(repr=False)
class LeakReport(Plotted):
    """What grew, largest first; what grew and was given back; and who held most at the end."""

    findings: list[Finding]
    transient: list[Holder]
    holders: list[Holder]
    totals: Memory
    period: str
    notes: list[str]
    rank: int | None = None
    at_exit: list[Held] = field(default_factory=list)
    """What was still held when a recorded program ended."""
    peak: Peak | None = None
    """None if MLX allocated nothing, or the recording is from before pyarray explained peaks."""
    running: bool = False
    """Whether this is the report so far, of a program that goes on."""
    child: int | None = None
    """The process id, in the report of a child under `pyarray run --children`."""
    _groups: list[Group] = field(default_factory=list, compare=False)
    _samples: list[Sample] = field(default_factory=list, compare=False)
    _timeline: Timeline = field(default_factory=Timeline, compare=False)
    _calls: dict[int, Call] = field(default_factory=dict, compare=False)
    _peak_shares: PeakShares | None = field(default=None, compare=False)

    @property
    def _summary(self) -> str:
        found = (f"{f.kind} {wording.size(f.bytes, True)} {f.holder or ''}" for f in self.findings)
        return "; ".join(map(str.strip, found)) or "no lasting growth"

    def __repr__(self) -> str:
        blocks = list(map(repr, self.findings)) or [f"No lasting growth in {self.period}."]
        if self.transient:
            blocks.append("\n".join(["Transient, given back:", *wording.holders(self.transient)]))
        if self.peak:
            blocks.append(repr(self.peak))
        rows = wording.holders(self.holders)
        at_exit = wording.holders(self.at_exit)
        largest = [(held.holder, held.bytes) for held in self.holders[: len(self.at_exit)]]
        if at_exit and largest == [(held.holder, held.bytes) for held in self.at_exit]:
            lines = ["Largest holders, still held at exit:", *at_exit]
        else:
            if at_exit:
                blocks.append("\n".join(["Still held at exit:", *at_exit]))
            lines = ["Largest holders:", *rows] if rows else []
        notes = map(printable, self.notes)
        blocks.append("\n".join([*lines, wording.totals(self.totals), *notes]))
        return fitted("\n\n".join(blocks))
