"""Samples over time, as series of numbers for the rules to read."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from pyarray._inspection.sample import Group, Sample, common_path

from . import trend

Path = tuple[str, ...]

LEAST_BYTES = 128 << 10
# Healthy code drifts by a few KiB a step. Growth counts from this much in all, and for each step.
_LEAST = {"bytes": (LEAST_BYTES, 8 << 10), "arrays": (32, 3), "nodes": (8, 0)}
_UNMARKED_STEPS = 32
_SLOW_SECONDS = 2


@dataclass
class Series:
    """Some groups in each sample."""

    groups: list[list[Group]]

    def __getitem__(self, figure: str) -> list[int]:
        return [sum(getattr(group, figure) or 0 for group in now) for now in self.groups]

    @property
    def last(self) -> list[Group]:
        return next((now for now in reversed(self.groups) if now), [])

    @property
    def holder(self) -> str:
        return "".join(common_path(group.path for group in self.last)) or "<many variables>"

    @property
    def site(self) -> str | None:
        for now in reversed(self.groups):
            if sited := [group for group in now if group.site]:
                return max(sited, key=lambda group: (group.buffer_bytes, group.pending)).site
        return None


def join(parts: Iterable[Series]) -> Series:
    moments = zip(*(part.groups for part in parts), strict=True)
    return Series([[group for groups in moment for group in groups] for moment in moments])


def _leaves(samples: list[Sample]) -> list[Series]:
    """A series for each holder. The shortest path to one can change from sample to sample."""
    leaves: dict[tuple[Path, Path], Series] = {}
    before: dict[tuple[Path, Path], Group] = {}
    for i, sample in enumerate(samples):
        now = {(group.path, group.via): group for group in sample.groups}
        gone = {_ending(group): key for key, group in before.items() if key not in now}
        for group in sample.groups:
            if (key := (group.path, group.via)) not in leaves:
                old = gone.pop(_ending(group), None)
                moved = old and before[old].arrays <= group.arrays
                leaves[key] = leaves.pop(old) if old and moved else Series([[] for _ in samples])
            leaves[key].groups[i].append(group)
        before = now
    for leaf in leaves.values():
        leaf.last[0] = _as_mostly_held([group for now in reversed(leaf.groups) for group in now])
    return list(leaves.values())


def _as_mostly_held(groups: list[Group]) -> Group:
    """The first group, with the usual kind of holder at each step of its path.

    The latest can mislead: at exit, tasks that waited all along are cancelled and hold exceptions.
    """
    if all(group.via == groups[0].via for group in groups):
        return groups[0]
    path = groups[0].path
    seen = (
        Counter(g.via[i] for g in groups if g.path[i:] == path[i:]) for i in range(-len(path), 0)
    )
    return replace(groups[0], via=tuple(kinds.most_common(1)[0][0] for kinds in seen))


def _ending(group: Group) -> tuple[Path, bool]:
    return group.path[-2:], group.via[0] == "cycle"


class History:
    def __init__(self, samples: list[Sample], *, stepped: bool) -> None:
        self.stepped = stepped
        self.samples = samples
        # What was let go after the last use of MLX, as when `main()` returns, still counts.
        last = max((i for i, sample in enumerate(samples) if sample.worked), default=0)
        fell = samples[last].totals.active_bytes < samples[last - 1].totals.active_bytes
        self._working = max(
            1, last + 1 if stepped or (fell and not samples[last].released) else last
        )
        self.times = [s.step if stepped else s.seconds for s in samples[: last + 1]]
        self.steps = samples[-1].step - samples[0].step
        self.leaves = _leaves(samples)
        self.unowned = self.growth(self.total("unowned_bytes"), self.least("bytes"), noisy=True)

    @property
    def final(self) -> Sample:
        """The last sample before the program let go at its end."""
        return self.samples[len(self.total("active_bytes")) - 1]

    def held(self, values: list[int]) -> list[int]:
        end = self._working
        while end < len(values) and values[end] >= values[end - 1]:
            end += 1
        return values[:end]

    def total(self, figure: str) -> list[int]:
        return self.held([sample.totals[figure] for sample in self.samples])

    def rise(self, series: Series, figure: str) -> int:
        return trend.rise(self.held(series[figure]))

    def least(self, unit: str) -> int:
        in_all, each = _LEAST[unit]
        return max(in_all, each * (self.steps or _UNMARKED_STEPS))

    def growth(
        self, values: list[int], least: int, *, noisy: bool = False, few: bool = False
    ) -> int:
        values = self.held(values)
        steady = trend.sustained(
            values, self.times, least, 2 if few or self.stepped else 3, self.stepped
        )
        return steady or (trend.under_noise(values, least) if noisy and not self.stepped else 0)

    def beyond_doubt(self, figure: str) -> int:
        """Growth in a total with nothing else to vouch for it.

        In a run, work in flight can look the same in a few samples, but is gone at the end.
        """
        values = self.total(figure)
        grown = self.growth(values, self.least("bytes"), noisy=True)
        lasted = figure == "unowned_bytes" and 2 * self.samples[-1].totals[figure] > grown
        return grown if self.stepped or lasted or len(set(trend.floor(values))) > 8 else 0

    def grows(self, series: Series, figure: str) -> int:
        values = series[figure]
        if figure == "pending_nodes":
            # A graph that could not be read is taken to be as it was.
            for i, now in enumerate(series.groups):
                if i and any(group.pending_nodes is None for group in now):
                    values[i] = max(values[i], values[i - 1])
            return self.growth(values, self.least("nodes"), noisy=True)
        least = self.least("bytes" if figure.endswith("bytes") else "arrays")
        # A slow program gets few samples, and two rises may then stand for many more.
        slow = self.times[-1] > _SLOW_SECONDS and self.rise(series, "arrays") >= 3
        return self.growth(values, least, few=slow)

    def multiplies(self, series: Series, figure: str) -> bool:
        """Whether a count keeps rising, however slowly."""
        return bool(self.growth(series[figure], 1, few=True))

    def promoted(self, series: Series) -> int:
        """The bytes that a fixed set of elements has gained. Between steps, once is enough."""
        pairs = list(zip(series["nbytes"], series["elements"], strict=True))
        narrowest = min((size / count for size, count in pairs if count), default=0)
        extra = self.held([round(size - count * narrowest) for size, count in pairs])
        # A model is often made in float32 and then narrowed. That is no fall to measure against.
        whole = [i for i in range(len(extra)) if pairs[i][1] >= 0.9 * pairs[len(extra) - 1][1]]
        start = min(whole, key=extra.__getitem__)
        extra[:start] = [extra[start]] * start
        grown = trend.rise(extra) if self.stepped else self.growth(extra, LEAST_BYTES, few=True)
        if grown < max(LEAST_BYTES, 2 * trend.largest_fall(extra)):
            return 0
        began = next(i for i, more in enumerate(trend.floor(extra)) if more > min(extra))
        return grown if pairs[began][1] >= 0.9 * pairs[len(extra) - 1][1] else 0

    def _is_growing(self, series: Series) -> bool:
        figures = ("arrays", "buffer_bytes", "pending_nodes")
        hides_memory = self.unowned and self.multiplies(series, "opaque")
        return bool(
            hides_memory or any(self.grows(series, f) for f in figures) or self.promoted(series)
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
                if self.rise(leaf, "arrays") or self.rise(leaf, "nbytes"):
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
        if (
            (depth or (self.stepped and not below))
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
            if self.growth([fanout[i - length] for fanout in fanouts], 1, few=True):
                return i
        return None
