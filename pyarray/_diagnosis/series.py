"""What a recording's samples show: who grew, by how much, and whether that has stopped."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from pyarray._base.paths import Via
from pyarray._records.recording import Recording

from . import trend
from .holder_series import LATE, HolderSeries, follow, join
from .thresholds import LEAST_BYTES, comparable

_LEAST_NODES = 8
# Work in flight can raise a total in a few samples in a row, but not to so many different levels.
_LEVELS_BEYOND_CHANCE = 8
# A holder has the same elements if it had this share of them.
_SAME_ELEMENTS = 0.9


class Series:
    def __init__(self, recording: Recording) -> None:
        self.samples, self.thresholds = comparable(recording)
        self.final = self.samples[-1]
        self.times = [sample.ticks for sample in self.samples]
        self._end = recording.end or self.final
        self.holders = [part for each in follow(self.samples) for part in each.by_steadiness()]
        self.unexplained = [sample.unexplained_bytes for sample in self.samples]
        self._charge_the_unmeasured()
        self.rest = HolderSeries([[] for _ in self.samples], self.times)
        """A stand-in holder for the unexplained memory, so that one rule can claim it."""
        self.growing = list(self._growing())
        """Holders that grew, joined where they did so as one. In a run they may have stopped."""

    def total(self, figure: str) -> list[int]:
        return [getattr(sample.totals, figure) for sample in self.samples]

    def goes_on(self, values: list[int], times: list[int]) -> bool:
        if not (indices := list(trend.rises(values))):
            return False
        when = [times[i] for i in indices]
        allowed = (when[-1] - times[indices[0] - 1]) * self.thresholds.pause
        if self.thresholds.step_is_named:  # It may grow only every few steps.
            allowed = max((b - a for a, b in pairwise(when)), default=0) + 1
        return times[len(values) - 1] - when[-1] <= allowed

    def growth(self, values: list[int], least: int, times: list[int], rises: int = 0) -> int:
        """Return how much the values rose, if they rose repeatedly and had not stopped."""
        grown = trend.repeated(values, least, rises or self.thresholds.least_rises)
        return grown if grown and self.goes_on(values, times) else 0

    def noisy_growth(self, values: list[int], least: int, times: list[int]) -> int:
        return self.growth(values, least, times) or trend.under_noise(values, least)

    @property
    def unexplained_growth(self) -> int:
        return self.noisy_growth(self.unexplained, self.thresholds.least_bytes, self.times)

    def beyond_doubt(self, values: list[int], *, at_end: int = 0) -> int:
        """Return the growth of a total that no holder confirms, if it is too steady to be chance.

        Work in flight looks like such growth, but does not last.
        """
        grown = self.noisy_growth(values, self.thresholds.least_bytes, self.times)
        lasted = 2 * at_end > grown and not self._end.in_flight
        is_steady = len(set(trend.floor(values))) > _LEVELS_BEYOND_CHANCE
        is_settled = not any(sample.in_flight for sample in self.samples)
        return grown if self.thresholds.step_is_named or lasted or (is_steady and is_settled) else 0

    @property
    def surely_unexplained(self) -> int:
        return self.beyond_doubt(self.unexplained, at_end=self._end.unexplained_bytes)

    def can_date(self, holder: HolderSeries) -> bool:
        """Whether to judge the holder by its arrays' births and uses, as well as by size."""
        is_dated = any(row.lives is not None for row in holder.last)
        return is_dated and not self.thresholds.step_is_named

    def more_nodes(self, holder: HolderSeries) -> int:
        """Return the pending operations that the holder gained, even if they ran at the end."""
        values = holder["pending_nodes"]
        read = [all(row.pending_nodes is not None for row in now) for now in holder.rows]
        for i in range(1, len(values)):
            if not read[i]:  # It is taken to be as it was.
                values[i] = max(values[i], values[i - 1])
        if not self.thresholds.step_is_named:
            values = _without_earlier_graph(values, self.times)
        peak = max(range(len(values)), key=lambda i: (values[i], read[i], i))
        never_read_again = peak < len(values) - 1 and not any(read[peak + 1 :])
        ran_at_the_end = values[-1] < values[peak] and self.times[peak] >= self.times[-1] * LATE
        if never_read_again or (ran_at_the_end and not self.thresholds.step_is_named):
            values = values[: peak + 1]
        return self.noisy_growth(values, _LEAST_NODES, holder.times)

    def deepens(self, holder: HolderSeries) -> bool:
        """Whether the holder's graphs get deeper, as opposed to its having more pending arrays."""
        pairs = zip(holder["pending_nodes"], holder["pending"], strict=True)
        depths = [nodes / arrays for nodes, arrays in pairs if nodes and arrays]
        return bool(depths and self.more_nodes(holder)) and max(depths) > 2 * depths[0]

    def multiplies(self, counts: list[int]) -> bool:
        """Whether a count has risen again and again, however slowly."""
        rises = trend.rises(counts)  # Several can fall between the last two samples.
        is_repeated = len(rises) > 1 or len(counts) - 1 in rises
        return is_repeated and trend.rise(counts) >= self.thresholds.least_rounds - 1

    def promoted(self, holder: HolderSeries) -> int:
        """Return the bytes that the holder gained because the same elements took a wider dtype.

        Between named steps, one such change is enough.
        """
        pairs = list(zip(holder["nbytes"], holder["elements"], strict=True))
        narrowest = min((size / count for size, count in pairs if count), default=0)
        extra = [round(size - count * narrowest) for size, count in pairs]
        # A model is often made in float32 and then narrowed. That is no fall to measure against.
        whole = [i for i, (_, count) in enumerate(pairs) if count >= _SAME_ELEMENTS * pairs[-1][1]]
        start = min(whole, key=extra.__getitem__, default=0)
        extra[:start] = [extra[start]] * start
        grown = trend.rise(extra)
        if not self.thresholds.step_is_named:
            grown = self.growth(extra, LEAST_BYTES, holder.times, rises=2)
        if grown < max(LEAST_BYTES, 2 * trend.largest_fall(extra)):
            return 0
        began = next(i for i, more in enumerate(trend.floor(extra)) if more > min(extra))
        return grown if began in whole else 0

    def _has_grown(self, holder: HolderSeries) -> bool:
        thresholds = self.thresholds
        # It can have begun too late for many samples to see it.
        is_often = self.can_date(holder) and holder.rounds >= thresholds.least_rounds
        for figure, least in (
            ("kept_bytes", thresholds.least_bytes),
            ("arrays", thresholds.least_arrays),
        ):
            values = holder[figure]
            if trend.repeated(values, least, 2) or (is_often and trend.rise(values) >= least):
                return True
        return bool(self.more_nodes(holder) or self.promoted(holder))

    def _charge_the_unmeasured(self) -> None:
        """Share the growth of unexplained memory equally among the growing holders of unknown size.

        Those are opaque objects, and pending graphs that were not measured.
        """
        takers = [
            holder
            for holder in (self.holders if self.unexplained_growth else ())
            if self.multiplies(holder["opaque"])
            or (
                any(row.pending and row.graph_bytes is None for row in holder.last)
                and (self.multiplies(holder["pending"]) or self.more_nodes(holder))
            )
        ]
        for i, lasting in enumerate(trend.floor(self.unexplained) if takers else ()):
            for rows in filter(None, (holder.rows[i] for holder in takers)):
                share = (rows[0].graph_bytes or 0) + lasting // len(takers)
                rows[0] = replace(rows[0], graph_bytes=share)
            self.unexplained[i] = 0

    def _growing(self) -> Iterator[HolderSeries]:
        siblings: dict[tuple[int | None, object], list[HolderSeries]] = defaultdict(list)
        rest = []
        for each in self.holders:
            path = each.last[0].path
            if each.last[0].is_garbage:
                continue
            if not self._has_grown(each):
                if trend.rise(each["arrays"]) or trend.rise(each["nbytes"]):
                    rest.append(each)
            elif (fork := self._fork(each)) is not None:
                siblings[fork, path[: fork + 1]].append(each)
            elif self.multiplies(each["arrays"]):
                siblings[0, path].append(each)
            elif each.in_library:  # Such as a cache's keys and values.
                siblings[None, path[:-1] or path].append(each)
            else:  # Parts of one object that grow from one line of the user's code.
                line = made.users_line or made.site if (made := each.made) else None
                siblings[None, (path[0], line) if line else path].append(each)
        yield from (join(parts, fork) for (fork, _), parts in siblings.items())
        yield from self._growing_together(rest, 0)

    def _growing_together(self, holders: list[HolderSeries], depth: int) -> Iterator[HolderSeries]:
        """Yield the holders that grow only when joined, such as the links of a linked list."""
        if len(holders) < self.thresholds.least_siblings:
            return
        branches = defaultdict(list)
        for each in holders:
            if len(path := each.last[0].path) > depth:
                branches[path[depth]].append(each)
        below = [
            one for same in branches.values() for one in self._growing_together(same, depth + 1)
        ]
        # In a whole run, a script's variables appear one after another with no leak at all.
        is_object = depth > (holders[0].last[0].via[0] in (Via.THREAD, Via.TASK))
        may_grow = is_object or (self.thresholds.step_is_named and not below)
        whole = join(holders, depth).by_steadiness()[0] if may_grow and len(branches) > 1 else None
        yield from [whole] if whole and self._has_grown(whole) else below

    def _fork(self, holder: HolderSeries) -> int | None:
        length = len(holder.last[0].path)
        # Earlier paths to the same holder may differ in length, but they end alike.
        fanouts = [(1,) * length + now[-1].fanout if now else (0,) * length for now in holder.rows]
        counts = ([fanout[i - length] for fanout in fanouts] for i in range(length))
        return next((i for i, each in enumerate(counts) if self.multiplies(each)), None)


def _without_earlier_graph(nodes: list[int], times: list[int]) -> list[int]:
    """Leave out a long graph from before the recording, if the program soon evaluated it.

    That fall would otherwise hide the growth that follows it.
    """
    early = bisect_right(times, times[0] + (times[-1] - times[0]) * (1 - LATE))
    start = min(range(early), key=nodes.__getitem__, default=0)
    return [nodes[start]] * start + nodes[start:] if nodes[0] > nodes[-1] else nodes
