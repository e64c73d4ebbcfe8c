"""Memory over time, with scopes and marks, thinned so that any length stays quick to draw."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TypeVar

from .sample import Memory

_BUCKETS = 300
_MOST = 8 * _BUCKETS
_SCOPE_NAMES = 6


@dataclass(slots=True)
class Point:
    """The totals of one sample, on the timeline."""

    seconds: float
    totals: Memory


@dataclass(slots=True)
class Mark:
    seconds: float
    mark: str


@dataclass(slots=True)
class Span:
    """A scope or a sweep, on the timeline."""

    seconds: float
    scope: str
    duration: float
    released_bytes: int
    thread: str


@dataclass(slots=True)
class Spans(Span):
    """Several spans that followed closely, joined into one."""

    times: int


@dataclass(slots=True)
class StepPeak:
    """The most that was active in one evaluation under a budget that fits."""

    seconds: float
    step_peak: int


Entry = Point | Mark | Span | StepPeak
E = TypeVar("E", Point, Mark, Span, StepPeak)


@dataclass
class Timeline:
    points: list[Point] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    step_peaks: list[StepPeak] = field(default_factory=list)

    def add(self, entry: Entry) -> None:
        if isinstance(entry, Point):
            _add(self.points, entry, _extremes)
        elif isinstance(entry, Mark):
            _add(self.marks, entry, lambda marks: marks[:1])
        elif isinstance(entry, StepPeak):
            _add(self.step_peaks, entry, lambda steps: [max(steps, key=attrgetter("step_peak"))])
        else:
            _add(self.spans, entry, _merged)


def _add(entries: list[E], entry: E, reduce: Callable[[list[E]], Iterable[E]]) -> None:
    if len(entries) >= 2 * _MOST:
        entries[:] = [kept for bucket in buckets(entries, _BUCKETS) for kept in reduce(bucket)]
    entries.append(entry)


def buckets(entries: list[E], count: int) -> Iterable[list[E]]:
    """The entries in order, split into equal stretches of time."""
    ordered = sorted(entries, key=attrgetter("seconds"))
    found = defaultdict(list)
    for entry in ordered:
        share = (entry.seconds - ordered[0].seconds) / (
            ordered[-1].seconds - ordered[0].seconds or 1
        )
        found[int(share * count)].append(entry)
    return found.values()


def _extremes(points: list[Point]) -> list[Point]:
    """Return the first point, the lowest, and the highest for each figure."""
    chosen = (
        points[0],
        min(points, key=lambda p: p.totals.active_bytes),
        max(points, key=lambda p: p.totals.active_bytes + p.totals.cache_bytes),
        max(points, key=lambda p: p.totals.active_bytes),
        max(points, key=lambda p: p.totals.unowned_bytes),
        max(points, key=lambda p: p.totals.cache_bytes),
    )
    ids = set(map(id, chosen))
    return [point for point in points if id(point) in ids]


def by_name(spans: list[Span]) -> dict[str, list[Span]]:
    """Return the spans by name. Beyond the first few names, the rest share one."""
    found: dict[str, list[Span]] = {}
    for span in spans:
        has_room = span.scope in found or len(found) < _SCOPE_NAMES
        found.setdefault(span.scope if has_room else "other scopes", []).append(span)
    return found


def _merged(spans: list[Span]) -> Iterable[Span]:
    for name, same in by_name(spans).items():
        start, end = same[0].seconds, max(span.seconds + span.duration for span in same)
        released = sum(span.released_bytes for span in same)
        times = sum(span.times if isinstance(span, Spans) else 1 for span in same)
        yield Spans(start, name, end - start, released, same[0].thread, times)
