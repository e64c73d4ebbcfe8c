"""Findings, and the report that prints them."""

import enum
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pyarray._base.display import Fact, Folded, Line, Note, Section, Shown, Title, as_text
from pyarray._base.keyed import Record
from pyarray._base.paths import Path, are_related, spelled
from pyarray._base.text import ONLY_SCALARS, counted, format_bytes
from pyarray._charts.by_holder import with_treemap_below
from pyarray._charts.over_time import timeline
from pyarray._records.bands import Bands
from pyarray._records.budgets import BudgetUse, Refusal
from pyarray._records.calls import Call, chain
from pyarray._records.peak import NEGLIGIBLE, ROWS, Peak
from pyarray._records.recording import Recording
from pyarray._records.sample import Figures, Memory
from pyarray._records.sums import Holder, HolderAtSite, Idle, by_group, holder_lines

# A terminal has 24 lines, and `pyarray run` prints an empty one first. Each further finding may add
# its own.
_SCREEN = 23
_FEW_ROWS, _ROWS_IN_HTML = 3, 40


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


WITH_NO_ARRAY = LeakKind.COMPILE_CAPTURE, LeakKind.UNEXPLAINED
"""The kinds of growth whose buffers no array owns."""


@dataclass(slots=True, repr=False)
class Finding(Record, Shown):
    kind: LeakKind
    holder: str | None = field(init=False)
    _path: Path = field(compare=False)
    """The holder's path, or an empty one if no holder is to blame."""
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

    def __post_init__(self) -> None:
        self.holder = spelled(self._path) or None

    def _lines(self, stack: Sequence[Call] = ()) -> list[Line]:
        growth = format_bytes(self.bytes_per_step or self.bytes, signed=True)
        growth += "" if self.bytes_per_step is None else " a step"
        lines: list[Line] = [Title(f"{growth}, {self.period}", self.kind)]
        if self.holder:
            lines.append(Fact("held by", f"{self.holder} ({self.detail})"))
        else:
            lines.append(Fact("seen as", self.detail))
        lines += [Fact("made at", self.site)] if self.site else []
        lines.append(Fact("fix", self.fix))
        if stack:
            lines.append(Folded(f"The whole stack, {counted(len(stack), 'call')}", stack))
        return [Section(lines, "div.pa-finding")]

    def matches(self, patterns: Sequence[str]) -> bool:
        return self.kind in (p.strip().lower() for p in patterns) or names_any(
            patterns, self.holder or ""
        )


def names_any(patterns: Sequence[str], holder: str) -> bool:
    """Whether a pattern matches whole names in the holder's path. `*` matches anything."""
    starred = (re.sub(r"\[\d+\]", "[*]", pattern.strip()) for pattern in patterns)
    regexes = (re.escape(pattern).replace(r"\*", ".*") for pattern in starred if pattern)
    # A pattern need not name a link that has no name of its own, such as ` -> dict`.
    texts = holder, re.sub(r" -> \w+(?=[.\[])", "", holder)
    return any(re.search(rf"(?<!\w){each}(?!\w)", text) for each in regexes for text in texts)


@dataclass(repr=False)
class LeakReport(Shown):
    """What grew, largest first; what grew and was given back; and who held most at the end."""

    findings: list[Finding]
    transient: list[Holder]
    holders: list[Holder]
    totals: Memory
    period: str
    notes: list[str]
    rank: int | None = None
    at_exit: list[HolderAtSite] = field(default_factory=list)
    """What was still held when a recorded program ended."""
    peak: Peak | None = None
    """None if MLX allocated nothing, or the recording is from before pyarray explained peaks."""
    running: bool = False
    """Whether this is the report so far, of a program that goes on."""
    child: int | None = None
    """The process id, in the report of a child under `pyarray run --children`."""
    idle: list[Idle] = field(default_factory=list)
    """What was never used again, after an unload or while the program went on."""
    budget: BudgetUse | None = None
    """None if no budget was in force."""
    refusal: Refusal | None = None
    """Of the evaluations that a budget refused, the one that needed the most."""
    _recording: Recording = field(compare=False, kw_only=True)
    _bands: Bands = field(compare=False, kw_only=True)
    _on_holders: list[str] = field(compare=False, kw_only=True)
    """The notes that each are about one holder, and give way where there is no room."""
    _shown_period: str = field(compare=False, kw_only=True)
    """How far the program had come when `holders` and `totals` were taken."""

    def plot(self) -> Any:
        """Return a Plotly figure of memory over time, above a treemap. Needs the `plot` extra."""
        return with_treemap_below(self._timeline(), self._recording.latest_work)

    def _timeline(self) -> Any:
        peak_bytes = self.peak.bytes if self.peak else None
        budget = self.budget.bytes if self.budget else None
        return timeline(self._recording.timeline, self._bands, peak_bytes, budget)

    @property
    def _summary(self) -> str:
        found = (f"{f.kind} {format_bytes(f.bytes, True)} {f.holder or ''}" for f in self.findings)
        return "; ".join(map(str.strip, found)) or "no lasting growth"

    def _answer(self, most: int | None) -> list[Line]:
        """Return the lines of the findings, and of the idle holders that no finding names."""
        calls = self._recording.calls
        lines = [line for f in self.findings for line in f._lines(chain(calls, f._stack))]
        clean = Section([Note(f"No lasting growth in {self.period}.")], "div.pa-finding.pa-clean")
        named = [f._path for f in self.findings if f.holder and most is not None]
        idle = [held for held in self.idle if not _is_among(held, named)]
        # A failed unload matters more than the peak, so these rows never give way to it.
        rows = _idle_lines(idle, None if most is None else _FEW_ROWS)
        title = Title("Idle: still held, and never used again")
        return (lines or [clean]) + ([Section([title, *rows], "div.pa-finding")] if idle else [])

    def _details(self, most: int | None, *, in_full: bool) -> list[Line]:
        """Return the lines that follow the findings. Unless `in_full`, no holder comes twice."""
        paths = [f._path for f in self.findings] + [held._path for held in self.idle]
        named = [] if in_full else list(filter(None, paths))
        lines = self._peak_lines(most, named, in_full)
        if in_full and self.transient:
            lines.append(
                Section([Title("Transient, given back"), *holder_lines(self.transient, most)])
            )
        if in_full:
            title = Title(f"Largest holders, after {self._shown_period}")
            lines.append(Section([title, *holder_lines(self.holders, most), Figures(self.totals)]))
        elif self.peak and not self._is_about_a_refusal:
            named += [row._path for row in self.peak.held]
        left_out = [] if in_full or most is None else self._on_holders[most // 2 :]
        notes = (Note(note) for note in self.notes if note not in left_out)
        return [*lines, *self._ending(most, named, in_full), *notes]

    @property
    def _is_about_a_refusal(self) -> bool:
        return bool(self.refusal and self.refusal._needed > (self.peak.bytes if self.peak else 0))

    def _peak_lines(self, most: int | None, named: list[Path], in_full: bool) -> list[Line]:
        """Return the lines on the peak.

        A refusal that needed more replaces it, unless `in_full`.
        """
        peak = self.peak if in_full or not self._is_about_a_refusal else None
        refusal = self.refusal if in_full or self._is_about_a_refusal else None
        lines: list[Line] = [Section(refusal._lines(most, with_advice=not peak))] if refusal else []
        return lines + ([Section(peak._lines(most, named, in_full))] if peak else [])

    def _ending(self, most: int | None, named: list[Path], in_full: bool) -> list[Line]:
        last = self._recording.samples[-1]
        totals, label = last.totals, "Still held at exit" if self.at_exit else "At the end"
        if self.running or not self._recording.end:
            label = "Now" if self.running else f"After {self.period}"
        least = max(ONLY_SCALARS, NEGLIGIBLE * max(self.totals.active_bytes, totals.active_bytes))
        # What `main()` held can be garbage by now, under another name.
        sites = {each.site for each in self.findings if each.site and not in_full}
        left = [row for row in last.rows if not (row.is_garbage and row.site in sites)]
        parts = [part.held() for part in by_group(left) if in_full or part.bytes >= least]
        figures = (
            f"Cache {format_bytes(totals.cache_bytes)}. Process "
            f"{format_bytes(totals.process_bytes)}."
        )
        rows = [held for held in parts if held.bytes and not _is_among(held, named)]
        return [
            Title(f"{label}: {format_bytes(totals.active_bytes)} active. {figures}"),
            *holder_lines(rows, most if in_full else _few(most), counts=in_full),
        ]

    def _lines(self) -> list[Line]:
        return [*self._answer(_ROWS_IN_HTML), *self._details(_ROWS_IN_HTML, in_full=True)]

    def _text(self, *, in_full: bool = False, heading: str = "") -> str:
        """Return the report as text, with as many rows as fit on a screen."""
        room = _SCREEN + sum(repr(finding).count("\n") + 2 for finding in self.findings[1:])
        for most in [None] if in_full else range(ROWS, -1, -1):
            text = as_text([*self._answer(most), *self._details(most, in_full=in_full)], heading)
            if text.count("\n") < room:
                break
        return text


def _idle_lines(idle: list[Idle], most: int | None) -> list[Line]:
    """Return a line for each holder. A fix follows the last of the neighbours that share it."""
    rows, shown = holder_lines(idle, most, counts=False), idle[:most]
    lines: list[Line] = []
    for row, held, after in zip(rows, shown, [*shown[1:], None], strict=False):
        is_shared = after is not None and after.fix == held.fix
        lines += [row, Fact("fix", held.fix)] if held.fix and not is_shared else [row]
    return lines + rows[len(shown) :]


def _few(most: int | None) -> int | None:
    return None if most is None else max(1, min(most, _FEW_ROWS))


def _is_among(held: Holder, paths: list[Path]) -> bool:
    return any(are_related(held._path, path) for path in paths)
