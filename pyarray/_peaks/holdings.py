"""What was held at a peak, and which of it the program went on to use."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pyarray._holders.paths import folded
from pyarray._inspection.sample import Group, Key, by_holder
from pyarray._inspection.stacks import Stacks
from pyarray._inspection.survey import Survey, by_pattern
from pyarray._native import probe

from .records import HeldAtPeak


class _Buffer(NamedTuple):
    bytes: int
    arrays: int
    lives: list[probe.Life] | None
    """Of the arrays on it, or None if it is known to be used."""


class Holdings:
    """From a survey just after the evaluation, which finds the same holders as one before it.

    An array that is an operation's input at the tick `since` or later counts as used.
    """

    def __init__(self, survey: Survey, roles: Sequence[str], since: int, stacks: Stacks) -> None:
        self._since = since
        sharers = defaultdict(list)
        for i, owner in enumerate(survey.buffers.owners):
            if survey.buffers.sizes[i] and roles[i] != "result":
                sharers[owner].append(i)
        buffers = []
        for owner, indices in sharers.items():
            lives = [probe.life(survey.arrays[i]) for i in indices]
            is_idle = all(lives) and all(roles[i] == "idle" for i in indices)
            known = list(filter(None, lives)) if is_idle else None
            buffers.append(_Buffer(survey.buffers.owned[owner], len(indices), known))
        self.shares = stacks.shares(
            (probe.birth_stack(survey.arrays[owner]), survey.buffers.owned[owner])
            for owner in sharers
        )
        paths = [folded(survey.paths[indices[0]]) for indices in sharers.values()]
        self._buffers: dict[Key, list[_Buffer]] = {
            key: [buffers[i] for i in members] for key, members in by_pattern(paths).items()
        }

    def _is_unused(self, buffer: _Buffer) -> bool:
        if buffer.lives is None:
            return False
        return not any(life.used >= self._since or life.captured for life in buffer.lives)

    def rows(self) -> list[HeldAtPeak]:
        groups: dict[bool, list[Group]] = {False: [], True: []}
        for (path, via), buffers in self._buffers.items():
            parts = defaultdict(list)
            for buffer in buffers:
                parts[self._is_unused(buffer)].append(buffer)
            for unused, part in parts.items():
                arrays, total = sum(b.arrays for b in part), sum(b.bytes for b in part)
                groups[unused].append(Group(path, via, (1,) * len(path), arrays, total))
        return [
            HeldAtPeak(holder.holder, holder.arrays, holder.bytes, unused)
            for unused, members in groups.items()
            for holder in by_holder(members)
        ]
