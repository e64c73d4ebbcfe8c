"""A sample's rows with the lives of their arrays, which go on changing after the sample is made."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from operator import attrgetter

import mlx.core as mx

from pyarray._base.paths import Via
from pyarray._probe import probe
from pyarray._records.sample import Key, Row
from pyarray._records.sums import grouped, whole

# How many of a row's arrays stand for it in its `lives`.
_MOST_SAMPLED_LIVES = 16
# A holder with this many arrays, each this small, is a data set, and slow to sample.
_LEAST_IN_A_DATA_SET, _SMALL_BYTES = 256, 16 << 10
# What a model gained in this many rounds of work is no part of its loading.
_ROUNDS_OF_A_CACHE = 3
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


def caches_in_models(rows: list[LiveRow], since: int) -> set[Key]:
    """Return the holders inside a model that were filled as it ran, if it ran from `since` on.

    Such a cache has old entries, and those are neither weights nor forgotten.
    """
    found = set()
    in_one_model = (each for each in rows if is_in_one_model(each.row))
    for model in grouped(in_one_model, lambda each: whole(each.row)).values():
        lives = [life for each in model for life in each.lives]
        if not any(life is None or life.used >= since for life in lives):
            continue
        for key, same in grouped(model, lambda each: each.row.key).items():
            entries = [life for each in same for life in each.sampled_lives]
            newest = max((life.born for life in entries), default=0)
            is_filled_later = any(life.used < newest for life in entries)
            has_rounds = len({life.round for life in entries}) >= _ROUNDS_OF_A_CACHE
            if has_rounds and is_filled_later and not _is_in_layers(same[0].row):
                found.add(key)
    return found


def is_in_one_model(row: Row) -> bool:
    return Via.MODULE in row.via and max(row.fanout[: len(whole(row))]) == 1


def _is_in_layers(row: Row) -> bool:
    """Whether the row is the weights of a list of layers, which a program may replace in turn."""
    by_key = (via is Via.DICT and count > 1 for via, count in zip(row.via, row.fanout, strict=True))
    return bool(row.in_module) and not any(by_key)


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
