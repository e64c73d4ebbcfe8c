"""Samples over time, as series of numbers for the rules to read."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from pyarray._inspection.sample import Occasion, Sample

from . import survivors, trend
from .series import Series, join, leaves_of

LEAST_BYTES = 128 << 10
# Healthy code drifts by a few KiB a step.
_LEAST_BYTES_A_STEP = 8 << 10
_UNMARKED_STEPS = 32
# Bytes can look flat while Metal's cap on the number of buffers comes near. A few steps that each
# keep a small result are far from it, so the count rises with the steps, up to a point.
LEAST_ARRAYS, _LEAST_ARRAYS_A_STEP, _ARRAYS_THAT_ALWAYS_COUNT = 32, 3, 100
_LEAST_NODES = 8
# A program that evaluates nothing can build this much on its way to its first evaluation.
_LEAST_NODES_WHILE_LAZY = 1000
LEAST_ROUNDS = 4
# A library's caches are mostly bounded, and one that is still filling looks like a leak. So growth
# that no line of the user's leads to must come this many times.
LEAST_ROUNDS_IN_A_LIBRARY = 12
# Growth has stopped once it has paused for this share of the time that it took. Samples taken by
# the clock, in a recording of version 1, can miss more of it.
_PAUSE, _PAUSE_BY_THE_CLOCK = 1 / 3, 2


class History:
    """`stepped` samples were all taken between the steps of `find_leaks`."""

    def __init__(self, samples: list[Sample], *, stepped: bool) -> None:
        self.stepped = stepped
        self.end = samples[-1] if samples[-1].occasion == Occasion.END else None
        self.dated = not stepped and samples[-1].evaluations is not None
        """Whether groups have the dates of their arrays."""
        self.is_lazy = self.dated and _is_lazy(samples)
        self.samples = self._comparable(samples)
        self.final = self.samples[-1]
        self.steps = samples[-1].step - samples[0].step
        self.times = [sample.step if stepped else sample.ticks or 0 for sample in self.samples]
        self.leaves = leaves_of(self.samples)
        self.least_bytes = max(LEAST_BYTES, _LEAST_BYTES_A_STEP * (self.steps or _UNMARKED_STEPS))
        if not stepped:
            self.least_bytes = min(self.least_bytes, 2 * LEAST_BYTES)
        self.unowned = self.growth(self.total("unowned_bytes"), self.least_bytes, noisy=True)

    def _comparable(self, samples: list[Sample]) -> list[Sample]:
        """Those taken at like moments, which are the same in each run of the program."""
        left_out = {Occasion.END}
        if self.end:
            left_out.add(Occasion.MEMORY)
        if not self.is_lazy:
            left_out.add(Occasion.BIRTHS)
        kept = [sample for sample in samples if sample.occasion not in left_out] or samples
        # The closing sample can be of the same moment as the last look.
        if self.dated and len(kept) > 2 and kept[-1].evaluations == kept[-2].evaluations:
            return kept if self.is_lazy else [*kept[:-2], kept[-1]]
        return kept

    def total(self, figure: str) -> list[int]:
        return [getattr(sample.totals, figure) for sample in self.samples]

    def growth(
        self, values: list[int], least: int, *, noisy: bool = False, few: bool = False
    ) -> int:
        """How much the values rose, if they did so again and again and had not stopped."""
        grown = trend.repeated(values, least, 2 if few or self.stepped else 3)
        if grown and self.goes_on(values):
            return grown
        return trend.under_noise(values, least) if noisy and not self.stepped else 0

    def goes_on(self, values: list[int]) -> bool:
        indices = list(trend.rises(values))
        if not indices:
            return False
        when, now = [self.times[i] for i in indices], self.times[len(values) - 1]
        if self.stepped:
            return now - when[-1] <= max((b - a for a, b in pairwise(when)), default=0) + 1
        pause = _PAUSE if self.dated else _PAUSE_BY_THE_CLOCK
        return now - when[-1] <= (when[-1] - self.times[indices[0] - 1]) * pause

    def as_seen(self, series: Series, figure: str) -> list[int]:
        """The figure in each sample, less a closing one that only repeats the last look."""
        is_repeat = series.groups[-1] and all(group.seen for group in series.groups[-1])
        if is_repeat and self.times[-2:-1] == [series.last[0].seen]:
            return series[figure][:-1]
        return series[figure]

    def beyond_doubt(self, figure: str) -> int:
        """Growth in a total with nothing else to vouch for it.

        Work in flight can look the same, but is gone at the end.
        """
        values = self.total(figure)
        grown = self.growth(values, self.least_bytes, noisy=True)
        end = (self.end or self.final).totals[figure]
        is_settled = not self.end.in_flight if self.end and self.dated else not self.dated
        lasted = figure == "unowned_bytes" and 2 * end > grown and is_settled
        if self.stepped or lasted:
            return grown
        in_flight = any(sample.in_flight for sample in self.samples)
        return grown if len(set(trend.floor(values))) > 8 and not in_flight else 0

    def more_nodes(self, series: Series) -> int:
        """The pending operations that it has gained, even if the program ended by running them."""
        values = self.as_seen(series, "pending_nodes")
        read = [all(g.pending_nodes is not None for g in now) for now in series.groups]
        for i in range(1, len(values)):
            if not read[i]:  # It is taken to be as it was.
                values[i] = max(values[i], values[i - 1])
        peak = max(range(len(values)), key=lambda i: (values[i], read[i], i))
        never_read_again = peak < len(values) - 1 and not any(read[peak + 1 :])
        ran_at_the_end = not self.stepped and self.times[peak] >= self.times[-1] * 3 / 4
        if never_read_again or (ran_at_the_end and values[-1] < values[peak]):
            values = values[: peak + 1]
        if not self.is_lazy or self.unowned:
            return self.growth(values, _LEAST_NODES, noisy=True)
        is_building = self.multiplies(series, "pending")
        return 0 if is_building else self.growth(values, _LEAST_NODES_WHILE_LAZY)

    def deepens(self, series: Series) -> bool:
        """Whether its graphs grow, and not only because it has more arrays with one each."""
        pairs = zip(series["pending_nodes"], series["pending"], strict=True)
        depths = [nodes / arrays for nodes, arrays in pairs if nodes and arrays]
        return bool(self.more_nodes(series)) and max(depths) > 2 * depths[0]

    def more_buffers(self, series: Series) -> bool:
        """Whether it has gained bytes or arrays again and again. In a run it may have stopped."""
        by_steps = _LEAST_ARRAYS_A_STEP * (self.steps or _UNMARKED_STEPS)
        least_arrays = min(_ARRAYS_THAT_ALWAYS_COUNT, max(LEAST_ARRAYS, by_steps))
        arrays = series["arrays"]
        if self.is_lazy:  # Building a model is no growth.
            arrays = [count - lazy for count, lazy in zip(arrays, series["pending"], strict=True)]
        for values, least in ((series["buffer_bytes"], self.least_bytes), (arrays, least_arrays)):
            if not self.dated:
                if self.growth(values, least, few=trend.rise(arrays) >= 3):
                    return True
            elif trend.repeated(values, least, 2):
                return True
            elif trend.rise(values) >= least and survivors.rounds(series) >= LEAST_ROUNDS:
                return True  # It began too late for many samples to see it.
        return False

    def multiplies(self, series: Series, figure: str) -> bool:
        """Whether a count has risen again and again, however slowly."""
        return self._rose(series[figure])

    def _rose(self, counts: list[int]) -> bool:
        if self.dated:
            # Several rises can fall between the last two samples.
            rises = trend.rises(counts)
            is_repeated = len(rises) > 1 or len(counts) - 1 in rises
            return is_repeated and trend.rise(counts) >= LEAST_ROUNDS - 1
        return bool(self.growth(counts, 1, few=True))

    def promoted(self, series: Series) -> int:
        """The bytes that a fixed set of elements has gained. Between steps, once is enough."""
        pairs = list(zip(series["nbytes"], series["elements"], strict=True))
        narrowest = min((size / count for size, count in pairs if count), default=0)
        extra = [round(size - count * narrowest) for size, count in pairs]
        # A model is often made in float32 and then narrowed. That is no fall to measure against.
        whole = [i for i in range(len(extra)) if pairs[i][1] >= 0.9 * pairs[-1][1]]
        start = min(whole, key=extra.__getitem__)
        extra[:start] = [extra[start]] * start
        grown = trend.rise(extra) if self.stepped else self.growth(extra, LEAST_BYTES, few=True)
        if grown < max(LEAST_BYTES, 2 * trend.largest_fall(extra)):
            return 0
        began = next(i for i, more in enumerate(trend.floor(extra)) if more > min(extra))
        return grown if pairs[began][1] >= 0.9 * pairs[-1][1] else 0

    def _is_growing(self, series: Series) -> bool:
        # A pending array holds its inputs, which may have no other owner.
        hides_memory = self.unowned and (
            self.multiplies(series, "opaque") or self.multiplies(series, "pending")
        )
        return bool(
            hides_memory
            or self.more_buffers(series)
            or self.more_nodes(series)
            or self.promoted(series)
        )

    def growing(self) -> Iterator[tuple[int | None, Series]]:
        """Each holder that grows, with the step of its path at which it gains members, if any."""
        siblings: dict[tuple[int | None, object], list[Series]] = defaultdict(list)
        rest = []
        for leaf in self.leaves:
            path = leaf.last[0].path
            if leaf.last[0].via[0] == "cycle":
                continue
            if not self._is_growing(leaf):
                if trend.rise(leaf["arrays"]) or trend.rise(leaf["nbytes"]):
                    rest.append(leaf)
            elif (fork := self._fork(leaf)) is not None:
                siblings[fork, path[: fork + 1]].append(leaf)
            elif self.multiplies(leaf, "arrays"):
                siblings[0, path].append(leaf)
            else:  # Parts of one object that grow from one line of the user's code.
                siblings[
                    None, (path[0], leaf.site.rpartition(" ")[2]) if leaf.site else path
                ].append(leaf)
        yield from ((fork, join(parts)) for (fork, _), parts in siblings.items())
        yield from self._growing_together(rest, 0)

    def _growing_together(self, leaves: list[Series], depth: int) -> Iterator[tuple[int, Series]]:
        """Groups that grow only as a whole: a linked list, or an object that gains attributes."""
        if len(leaves) < (2 if self.stepped else 5):
            return
        branches = defaultdict(list)
        for leaf in leaves:
            if len(path := leaf.last[0].path) > depth:
                branches[path[depth]].append(leaf)
        below = [
            found
            for parts in branches.values()
            for found in self._growing_together(parts, depth + 1)
        ]
        # In a whole run, a script's variables appear one after another with no leak at all.
        in_thread = leaves[0].last[0].via[0] == "thread"
        is_object = depth > (1 if in_thread else 0)
        if (
            (is_object or (self.stepped and not below))
            and len(branches) > 1
            and self._is_growing(series := join(leaves))
        ):
            yield depth, series
        else:
            yield from below

    def _fork(self, leaf: Series) -> int | None:
        length = len(leaf.last[0].path)
        # Earlier paths to the same holder may differ in length, but they end alike.
        fanouts = [(1,) * length + now[0].fanout if now else (0,) * length for now in leaf.groups]
        for i in range(length):
            if self._rose([fanout[i - length] for fanout in fanouts]):
                return i
        return None


def _is_lazy(samples: list[Sample]) -> bool:
    """Whether most of the run came after its last evaluation, or it had none."""
    first, last = samples[0].ticks or 0, samples[-1].ticks or 0
    since = next(s.ticks or 0 for s in samples if s.evaluations == samples[-1].evaluations)
    return last - since > since - first
