"""A holder's groups, followed from sample to sample."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from pyarray._inspection.sample import Group, Sample, common_path

Path = tuple[str, ...]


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
    def _sited(self) -> Group | None:
        for now in reversed(self.groups):
            if sited := [group for group in now if group.site]:
                return max(sited, key=lambda group: (group.buffer_bytes, group.pending))
        return None

    @property
    def site(self) -> str | None:
        return group.site if (group := self._sited) else None

    @property
    def stack(self) -> int | None:
        return group.stack if (group := self._sited) else None

    @property
    def in_library(self) -> bool:
        """Whether no line of the user's made any of it."""
        return all(group.in_library for group in self.last)


def join(parts: Iterable[Series]) -> Series:
    moments = zip(*(part.groups for part in parts), strict=True)
    return Series([[group for groups in moment for group in groups] for moment in moments])


def leaves_of(samples: list[Sample]) -> list[Series]:
    """A series for each holder. The shortest path to one can change from sample to sample."""
    leaves: dict[tuple[Path, Path], Series] = {}
    before: dict[tuple[Path, Path], Group] = {}
    for i, sample in enumerate(samples):
        now = {group.key: group for group in sample.groups}
        gone = {_ending(group): key for key, group in before.items() if key not in now}
        nameless = {
            g.oldest: k for k, g in before.items() if k not in now and g.is_nameless and g.oldest
        }
        for group in sample.groups:
            if (key := group.key) not in leaves:
                old = gone.pop(_ending(group), None) or nameless.pop(group.oldest, None)
                old = old if old in leaves else None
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
