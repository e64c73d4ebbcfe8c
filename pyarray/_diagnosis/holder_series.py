"""A holder's rows, followed from sample to sample."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from pyarray._base.paths import Path, Via, spelled, unnamed
from pyarray._records.sample import Key, Row, Sample
from pyarray._records.sums import common_path, grouped

# A line is steady if it has not changed since this share of the time had passed.
LATE = 3 / 4


class Life(NamedTuple):
    born: int
    round: int
    """How many rounds of work came before the array's birth."""
    used: int


@dataclass(eq=False)
class HolderSeries:
    """A holder's rows in each sample of a recording."""

    rows: list[list[Row]]
    clock: list[int]
    """The time of each sample."""
    fork: int | None = None
    """The index of the step in the holder's path at which it gains members, if it does."""

    def __getitem__(self, figure: str) -> list[int]:
        return [sum(getattr(row, figure) or 0 for row in now) for now in self.rows]

    @property
    def times(self) -> list[int]:
        """The time of the holder's rows in each sample. A closing sample can have earlier rows."""
        seen = max((row.seen or self.clock[-1] for row in self.rows[-1]), default=self.clock[-1])
        return [*self.clock[:-1], seen]

    @property
    def last(self) -> list[Row]:
        return next((now for now in reversed(self.rows) if now), [])

    @property
    def path(self) -> Path:
        """The path that the holder's latest rows have in common."""
        return common_path(self.last) or unnamed("many variables")

    @property
    def name(self) -> str:
        return spelled(self.path)

    @property
    def in_library(self) -> bool:
        """Whether none of the holder's arrays came from a line of the user's own code."""
        return all(row.in_library for row in self.last)

    @property
    def made(self) -> Row | None:
        """A row from the line that has added most to the holder of late."""
        sited = next((s for now in self.rows[::-1] if (s := [r for r in now if r.site])), [])
        before, now = _by_line(self._late), _by_line(sited)

        def gain(row: Row) -> tuple[int, ...]:
            pairs = zip(now[row.site], before.get(row.site, (0, 0, 0)), strict=True)
            return *(max(0, a - b) for a, b in pairs), row.kept_bytes, row.oldest

        return max(sited, key=gain, default=None)

    @property
    def _late(self) -> list[Row]:
        start, end = self.clock[0], self.clock[-1]
        index = bisect_right(self.clock, start + (end - start) * LATE) - 1
        return self.rows[max(0, min(index, len(self.rows) - 3))]

    def by_steadiness(self) -> list["HolderSeries"]:
        """Split the holder into the lines that still change and those that do not."""
        before, now = _by_line(self._late), _by_line(self.rows[-1])
        steady = {site for site in now if now[site] == before.get(site)}
        if not 0 < len(steady) < len(now):
            return [self]
        return [
            replace(
                self, rows=[[r for r in rows if (r.site in steady) == is_in] for rows in self.rows]
            )
            for is_in in (False, True)
        ]

    def lives(self, index: int = -1) -> list[Life]:
        """Return the lives of the holder's arrays that one sample has, oldest first."""
        return sorted(Life(*dates) for row in self.rows[index] for dates in row.lives or ())

    @property
    def rounds(self) -> int:
        """In how many different rounds the holder's latest arrays were born, up to about 16."""
        # The parts of one entry can be made at different moments, so alike arrays are compared.
        alike: dict[Key, set[int]] = defaultdict(set)
        for row in self.rows[-1]:
            alike[row.key].update(dates[1] for dates in row.lives or ())
        most = max(map(len, alike.values()), default=0)
        return most if most > 1 else len(set().union(*alike.values()))


def _by_line(rows: list[Row]) -> dict[str | None, tuple[int, ...]]:
    lines: dict[str | None, tuple[int, ...]] = {}
    for row in rows:
        figures = row.kept_bytes, row.arrays, row.pending_nodes or 0
        lines[row.site] = tuple(map(sum, zip(figures, lines.get(row.site, (0, 0, 0)), strict=True)))
    return lines


def join(parts: Iterable[HolderSeries], fork: int | None = None) -> HolderSeries:
    first, *_ = members = list(parts)
    moments = zip(*(part.rows for part in members), strict=True)
    return HolderSeries(
        [[row for rows in now for row in rows] for now in moments], first.clock, fork
    )


def follow(samples: list[Sample]) -> list[HolderSeries]:
    """Return a series for each holder. The shortest path to one can change between samples."""
    clock = [sample.ticks for sample in samples]
    holders: dict[Key, HolderSeries] = {}
    before: dict[Key, list[Row]] = {}
    for i, sample in enumerate(samples):
        now = grouped(sample.rows, lambda row: row.key)
        gone = {mark: key for key in before if key not in now for mark in _marks(before[key][0])}
        for key, rows in now.items():
            if key not in holders:
                marks = *_marks(rows[0]), rows[0].oldest
                old = next((gone[mark] for mark in marks if gone.get(mark) in holders), None)
                if old and sum(r.arrays for r in before[old]) <= sum(r.arrays for r in rows):
                    holders[key] = holders.pop(old)
                else:
                    holders[key] = HolderSeries([[] for _ in samples], clock)
            holders[key].rows[i] += rows
        before = now
    for holder in holders.values():
        via = _usual_kinds([row for now in reversed(holder.rows) for row in now])
        holder.last[:] = [replace(row, via=via) for row in holder.last]
    return list(holders.values())


def _marks(row: Row) -> list[object]:
    """Return what identifies a holder under another path: its ending, or else its first birth."""
    ending = row.path[-2:], row.is_garbage
    return [ending, row.oldest] if row.is_nameless and row.oldest else [ending]


def _usual_kinds(rows: list[Row]) -> tuple[Via, ...]:
    """Return the most common kind of holder at each step of the first row's path.

    The latest can mislead: at exit, tasks that waited all along are cancelled and hold exceptions.
    """
    path = rows[0].path
    if all(row.via == rows[0].via for row in rows):
        return rows[0].via
    seen = (Counter(r.via[i] for r in rows if r.path[i:] == path[i:]) for i in range(-len(path), 0))
    return tuple(kinds.most_common(1)[0][0] for kinds in seen)
