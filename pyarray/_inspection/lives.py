"""A sample's rows with the lives of their arrays, which go on changing after the sample is made."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from operator import attrgetter

import mlx.core as mx

from pyarray._probe import probe
from pyarray._records.sample import Key, Row

# How many of a row's arrays stand for it in its `lives`.
_MOST_SAMPLED_LIVES = 16
# A holder with this many arrays, each this small, is a data set, and slow to sample.
_LEAST_IN_A_DATA_SET, _SMALL_BYTES = 256, 16 << 10
_numbers = itertools.count(1)


@dataclass(slots=True)
class LiveRow:
    row: Row
    lives: list[probe.Life | None]
    """The life of each array, or None for an array that counts as used."""
    sizes: list[int]
    """The bytes that are charged to each array."""
    sharers: dict[int, list[probe.Life | None]]
    """The lives of the other arrays on an array's buffer, by that array's index."""
    sampled_lives: list[probe.Life]
    is_result: bool
    """Whether the evaluation that the sample is about made these arrays."""

    def dated(self, *, alive_after: int = 0) -> Row:
        """Return the row with the dates of the arrays that outlived so many evaluations."""
        lasted = [life for life in self.sampled_lives if not 0 < life.died <= alive_after]
        dates: list[tuple[int, ...]] = [(life.born, life.round, life.used) for life in lasted]
        return replace(self.row, lives=dates if self.sampled_lives else None)

    def unused(self, since: int, *, alive_after: int = 0) -> Row:
        """Return the part of the row that nothing has read from the tick `since` on."""
        if not since:
            return part_of(self.row, 0, 0)
        # A compiled function reads its constants unseen. Any array from before may be one.
        are_constants_used = probe.counters().captures_used >= since

        def is_unused(life: probe.Life | None) -> bool:
            if not life or life.used >= since or 0 < life.died <= alive_after:
                return False
            return not (are_constants_used and (life.captured or not life.born))

        sizes = [
            amount
            for i, (life, amount) in enumerate(zip(self.lives, self.sizes, strict=True))
            if is_unused(life) and all(map(is_unused, self.sharers.get(i, ())))
        ]
        return part_of(self.row, len(sizes), sum(sizes))


def part_of(row: Row, arrays: int, kept_bytes: int) -> Row:
    return replace(row, arrays=arrays, buffer_bytes=kept_bytes, graph_bytes=0)


def sampled_lives(lives: Iterable[probe.Life | None], arrays: int) -> list[probe.Life]:
    """Return a few of the lives: the oldest, the newest and some in between."""
    seen = sorted((life for life in lives if life and life.born), key=attrgetter("born"))
    if len(seen) > _MOST_SAMPLED_LIVES:
        return [
            seen[i * (len(seen) - 1) // (_MOST_SAMPLED_LIVES - 1)]
            for i in range(_MOST_SAMPLED_LIVES)
        ]
    return seen if len(seen) >= min(2, arrays) else []


def is_data_set(row: Row) -> bool:
    return (
        row.arrays >= _LEAST_IN_A_DATA_SET
        and row.buffer_bytes <= _SMALL_BYTES * row.arrays
        and not row.pending
        and row.kept_weights is None
    )


class StableRows:
    """Rows of many small arrays that do not change, which later samples reuse unread."""

    def __init__(self) -> None:
        self._counts: dict[Key, int] = {}
        self._reset()

    def others(self) -> list[mx.array]:
        """Return the recorded arrays outside these rows. If one of the rows changed, return all."""
        arrays = probe.recorded(self._number)
        if probe.count_recorded() - len(arrays) >= sum(each.row.arrays for each in self.rows):
            return arrays
        self._reset()
        return probe.recorded()

    def _reset(self) -> None:
        self.rows: list[LiveRow] = []
        self._number = next(_numbers)

    def consider(self, found: list[tuple[LiveRow, list[mx.array]]]) -> None:
        """Add each row of many arrays, unless it has changed since the sample before."""
        members = {each.row.key for each in self.rows}
        if any(each.row.key in members for each, _ in found):
            self._reset()
            return
        counts = {each.row.key: each.row.fanout[-1] for each, _ in found}
        for each, arrays in found:
            row, count = each.row, counts[each.row.key]
            will_last = not (row.is_nameless or row.is_garbage or each.is_result)
            if is_data_set(row) and will_last and self._counts.get(row.key, count) == count:
                self.rows.append(each)
                probe.join_stable_group(arrays, self._number)
        self._counts |= {
            key: count for key, count in counts.items() if count >= _LEAST_IN_A_DATA_SET
        }
