"""Sorting arrays into a sample's rows: by holder, and then by line and dtype."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import compress
from operator import attrgetter
from typing import NamedTuple

import mlx.core as mx

from pyarray._arrays.dtypes import dtype_name
from pyarray._base.paths import Path, folded, general
from pyarray._model import loader
from pyarray._probe import probe
from pyarray._records.sample import RANDOM_STATE, Key, Row, Sample

from .census import Census
from .lives import LiveRow, sampled_lives
from .sites import Site, site_of_stack
from .stacks import Stacks

# These bound a sample's size. Past them paths are cut shorter, and the rarer lines are joined.
_MOST_HOLDERS, _MOST_LINES, _SHORT_PATH = 1000, 16, 8


class LiveSample(NamedTuple):
    """A sample as it is taken. Its census holds the arrays, so keep only the first two fields."""

    sample: Sample
    live_rows: list[LiveRow]
    census: Census
    paths: list[Path]
    """The path to each array of the census."""
    members: list[tuple[LiveRow, list[mx.array]]]
    """The arrays of each row that was not carried over from an earlier sample."""
    optimizers: list[object]
    """The optimizers of `mlx.optimizers` that the search for holders met."""


class RowBuilder:
    """Sorts arrays into rows: by holder, and then by line and dtype."""

    def __init__(self, live: LiveSample, stacks: Stacks | None, roles: list[str | None]) -> None:
        self._live, self._stacks, self._roles = live, stacks, roles
        arrays = live.census.arrays
        self._nbytes = list(map(attrgetter("nbytes"), arrays))
        self._dtypes = list(map(attrgetter("dtype"), arrays))
        self._are_stubs = (
            loader.load().are_stubs(arrays) if loader.has_stubs else [False] * len(arrays)
        )
        self._births = _birth_stacks(arrays) if stacks else list(map(probe.birth_stack, arrays))
        self._lives = list(map(probe.life, arrays)) if stacks else [None] * len(arrays)
        self._unless_read = [
            None if role in ("input", "result") else life
            for role, life in zip(roles, self._lives, strict=True)
        ]
        self._sharers: dict[int, list[int]] = defaultdict(list)
        for i, owner in enumerate(live.census.buffers.owners):
            if owner != i:
                self._sharers[owner].append(i)
        self._sites: dict[int, Site] = {0: Site()}

    def all(self) -> list[tuple[LiveRow, list[mx.array]]]:
        rows = []
        for key, (fanout, members) in by_holder(self._live.paths).items():
            if is_random_state := key[0] == RANDOM_STATE:
                for i in members:  # Each draw reads it unseen.
                    self._unless_read[i] = None
            for (site, dtype, _), indices in self._by_line(members).items():
                row = Row(*key, fanout, len(indices), site=site.text)
                row.users_line, row.in_library = site.users_line, site.in_library
                row.dtype = dtype_name(dtype)
                if is_random_state:
                    row.in_constructor = _is_in_constructor(self._births[indices[0]])
                row.elements = sum(map(self._nbytes.__getitem__, indices)) // dtype.size
                rows.append(
                    (self._filled(row, indices), [self._live.census.arrays[i] for i in indices])
                )
        return rows

    def _by_line(self, members: list[int]) -> dict[tuple[Site, mx.Dtype, bool], list[int]]:
        lines = defaultdict(list)
        for i in members:
            stack = self._births[i]
            if (place := stack.key if stack else 0) not in self._sites:
                self._sites[place] = site_of_stack(stack)
            lines[self._sites[place], self._dtypes[i], self._roles[i] == "result"].append(i)
        for key in sorted(lines, key=lambda line: len(lines[line]))[:-_MOST_LINES]:
            rare = lines.pop(key)
            lines[Site(), *key[1:]] += rare
        return lines

    def _filled(self, row: Row, indices: list[int]) -> LiveRow:
        buffers, nbytes = self._live.census.buffers, self._nbytes
        sizes = [buffers.owned[i] for i in indices]
        sharers = {n: self._sharers[i] for n, i in enumerate(indices) if i in self._sharers}
        shown = [nbytes[i] for i in indices]
        row.buffer_bytes, row.nbytes, row.graph_bytes = sum(sizes), sum(shown), 0
        for n, others in sharers.items():
            shown[n] += sum(nbytes[i] for i in others)
        row.spare_bytes = sum(a - b for a, b in zip(sizes, shown, strict=True) if a > b)
        if any(are_stubs := [self._are_stubs[i] for i in indices]):
            row.kept_weights = sum(compress(sizes, are_stubs))
        row.pending = [buffers.sizes[i] for i in indices].count(None)
        if self._stacks:
            made = Counter[probe.Stack | None]()
            for i, amount in zip(indices, sizes, strict=True):
                made[self._births[i]] += amount
            newest = max(indices, key=lambda i: probe.order(self._live.census.arrays[i]))
            row.stack = self._stacks.number_of(self._births[newest])
            row.shares = self._stacks.shares(made.items())
        lives = self._unless_read
        return LiveRow(
            row,
            [lives[i] for i in indices],
            sizes,
            {n: [lives[i] for i in others] for n, others in sharers.items()},
            sampled_lives((self._lives[i] for i in indices), len(indices)),
            self._roles[indices[0]] == "result",
        )


def _birth_stacks(arrays: list[mx.array]) -> list[probe.Stack | None]:
    """Return the stack that made each array, even if `compile` has since given it a new object."""
    stacks = list(map(probe.birth_stack, arrays))
    unknown = [i for i, stack in enumerate(stacks) if not stack and probe.order(arrays[i])]
    if unknown and (model := loader.load_if_possible()):
        for i, stack in zip(unknown, model.first_stacks([arrays[i] for i in unknown]), strict=True):
            stacks[i] = stack
    return stacks


def _is_in_constructor(stack: probe.Stack | None) -> bool:
    return stack is not None and any(code.co_name == "__init__" for code, _ in stack.calls)


def by_holder(unfolded: Iterable[Path]) -> dict[Key, tuple[tuple[int, ...], list[int]]]:
    """Group the paths that differ only in indices and keys.

    Return each group's fanout and indices.
    """
    paths: list[Path] = list(map(folded, unfolded))
    depth = max(map(len, paths), default=0)
    while True:
        members = defaultdict(list)
        for i, path in enumerate(paths):
            members[tuple([(step.pattern, step.via) for step in path[:depth]])].append(i)
        if len(members) <= _MOST_HOLDERS or depth <= 1:
            break
        depth = min(depth - 1, _SHORT_PATH)
    found = {}
    for indices in members.values():
        same = zip(*(paths[i][:depth] for i in indices), strict=False)
        first = paths[indices[0]][:depth]
        key = general(first), tuple(step.via for step in first)
        found[key] = tuple(len(set(map(id, each))) for each in same), indices
    return found
