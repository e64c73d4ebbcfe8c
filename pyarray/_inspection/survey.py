"""Making a ledger: every array, its holder, its line and its buffer."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import mlx.core as mx

from pyarray._arrays import graph
from pyarray._base.dtypes import dtype_name
from pyarray._cpython import collector, garbage, process
from pyarray._cpython.locking import lock
from pyarray._holders.paths import Path, folded
from pyarray._holders.roots import Roots
from pyarray._native import probe
from pyarray._native.model import loader
from pyarray._native.model.interface import Graph, Model

from . import traces
from .buffers import Buffers, buffers_of
from .census import is_live, totals_of
from .ledger import Key, Ledger, Row
from .lives import Crowd, LiveRow, witnesses
from .search import RANDOM_STATE, Hurry, Search
from .sites import Site, site_of_stack
from .stacks import Stacks

# These bound a ledger's size. Past them paths are cut shorter, and the rarer lines are joined.
_MOST_HOLDERS, _MOST_LINES, _SHORT_PATH = 1000, 16, 8
# Reading copies each node, so a graph larger than this is read only once.
_MOST_NODES = 100_000
# Less can be scalars in compiled functions. More is worth a search for what has no array.
_LEAST_UNEXPLAINED = 64 << 10


class Ended(NamedTuple):
    """An evaluation that has just ended."""

    model: Model | None
    graph: Graph | None

    def roles(self, arrays: list[mx.array]) -> dict[int, str]:
        """By id: whether it made each array (`result`), or any graph reads it (`input`)."""
        roles = self.model.roles(self.graph, arrays) if self.model else ()
        return dict(zip(map(id, arrays), roles, strict=False))


class Survey(NamedTuple):
    """The last three hold the arrays: keep only the first two."""

    ledger: Ledger
    live_rows: list[LiveRow]
    arrays: list[mx.array]
    paths: list[Path]
    buffers: Buffers


class Surveyor:
    """Makes the ledgers of one program. Given `stacks`, they have lines, dates and traces."""

    def __init__(self, stacks: Stacks | None = None) -> None:
        self._stacks, self._crowd = stacks, Crowd()
        self.barren: set[int] = set()
        """For each `Hurry` that is used with it."""
        self._too_deep: Key | None = None
        self._unexplained, self._may_miss_arrays = 0, False

    def survey(
        self,
        first: Roots | None = None,
        hurry: Hurry | None = None,
        *,
        after: Ended | None = None,
        with_rows: bool = True,
    ) -> Survey:
        """With a `hurry`, it lists only the arrays that the probe knows, and looks where usual.

        `after` an evaluation, its results have rows of their own.
        """
        # Our references would make another thread's scope skip these arrays, so it waits.
        with lock, collector.paused():
            young = garbage.young_objects()
            return probe.quietly(partial(self._survey, young, first or [], hurry, after, with_rows))

    def _survey(
        self,
        young: list[Any],
        first: Roots,
        hurry: Hurry | None,
        after: Ended | None,
        rows: bool,
    ) -> Survey:
        host = process.host_bytes()
        arrays = self._recorded() if hurry else probe.instances(mx.array)
        arrays[:] = sorted(filter(is_live, arrays), key=probe.order)
        role = after.roles(arrays) if after else {}
        results = {key for key, each in role.items() if each == "result"}
        compiled = traces.worth_naming() if rows and not after else {}
        search = Search(young, arrays, [f for same in compiled.values() for f in same], hurry)
        search.run(first, results)
        # A buffer that was held before is charged to what held it.
        found = sorted(search.found, key=lambda array: id(array) in results)
        paths, buffers = list(map(search.paths.to, found)), buffers_of(found)
        crowd = self._crowd.rows.copy() if hurry else []
        in_cycles = (n for n, at in zip(buffers.owned, paths, strict=True) if at[0].via == "cycle")
        totals = totals_of(
            len(found) + sum(each.row.arrays for each in crowd),
            sum(buffers.owned) + sum(each.row.buffer_bytes for each in crowd),
            garbage_bytes=sum(in_cycles),
            host_bytes=host,
        )
        survey = Survey(Ledger(totals, []), [], found, paths, buffers)
        if rows:
            made = _Rows(survey, self._stacks, [role.get(id(array)) for array in found]).all()
            for each, members in made:
                each.row.in_module = id(members[0]) in search.in_modules
            self._read_graphs(made, after and after.graph)
            if hurry:
                self._crowd.consider(made)
            survey.live_rows.extend([*crowd, *(each for each, _ in made)])
            survey.ledger.rows = [each.dated() for each in survey.live_rows]
            if not after:
                self._explain_the_rest(survey.ledger, search)
            survey.ledger.compiled = traces.described(compiled, search, self._stacks)
            survey.ledger.lost_captures = probe.lost_captures()
        search.learn()
        return survey

    def forget_crowd(self) -> None:
        """Its rows keep the names that they had, so call this where those may change."""
        self._crowd = Crowd()

    def _recorded(self) -> list[mx.array]:
        """A scan of the heap takes longer than all the rest, so a hurried survey avoids it."""
        # Such as the one that a DLPack capsule makes for itself, but not a transform's stand-ins.
        if self._may_miss_arrays and not probe.is_tracing():
            known = probe.count_recorded()
            for array in probe.instances(mx.array):
                probe.remember(array)
            self._may_miss_arrays = probe.count_recorded() > known
        return self._crowd.others()

    def _explain_the_rest(self, ledger: Ledger, search: Search) -> None:
        if (left := ledger.unexplained_bytes) > self._unexplained * 5 // 4 + _LEAST_UNEXPLAINED:
            self._unexplained, self._may_miss_arrays = left, True
        if left > _LEAST_UNEXPLAINED:
            search.find_opaque()
        for (path, via), (fanout, members) in _holders(map(search.paths.to, search.opaque)).items():
            ledger.rows.append(Row(path, via, fanout, opaque=len(members)))

    def _read_graphs(
        self, made: list[tuple[LiveRow, list[mx.array]]], evaluated: Graph | None
    ) -> None:
        """A node or an input that several rows need counts for the first."""
        pending = [(each, arrays) for each, arrays in made if each.row.pending]
        if all(each.row.key != self._too_deep for each, _ in pending):
            self._too_deep = None
        if not pending:
            return
        groups = [arrays for _, arrays in pending]
        sizes = [None] * len(groups) if self._too_deep else graph.sizes(groups, evaluated)
        for (each, _), size in zip(pending, sizes, strict=True):
            row = each.row
            if not size:
                row.pending_nodes, row.graph_bytes, row.unread = None, None, loader.problem()
                continue
            row.pending_nodes, row.slices = size["operations"], size["slices"]
            row.graph_bytes = size["bytes"]
            empty = [i for i, amount in enumerate(each.sizes) if not amount]
            for n, i in enumerate(empty):
                each.sizes[i] = (size["bytes"] + n) // len(empty)
            if size["operations"] > _MOST_NODES:
                self._too_deep = row.key


class _Rows:
    """Sorts a survey's arrays by holder, and then by line and dtype."""

    def __init__(self, survey: Survey, stacks: Stacks | None, roles: list[str | None]) -> None:
        self._survey, self._stacks, self._roles = survey, stacks, roles
        arrays = survey.arrays
        self._nbytes = list(map(attrgetter("nbytes"), arrays))
        self._dtypes = list(map(attrgetter("dtype"), arrays))
        self._births = list(map(probe.birth_stack, arrays))
        self._lives = list(map(probe.life, arrays)) if stacks else [None] * len(arrays)
        self._unless_read = [
            None if role in ("input", "result") else life
            for role, life in zip(roles, self._lives, strict=True)
        ]
        self._sharers: dict[int, list[int]] = defaultdict(list)
        for i, owner in enumerate(survey.buffers.owners):
            if owner != i:
                self._sharers[owner].append(i)
        self._sites: dict[int, Site] = {0: Site()}

    def all(self) -> list[tuple[LiveRow, list[mx.array]]]:
        rows = []
        for key, (fanout, members) in _holders(self._survey.paths).items():
            if is_random_state := key[0] == (RANDOM_STATE[0].text,):
                for i in members:  # Each draw reads it unseen.
                    self._unless_read[i] = None
            for (site, dtype, _), indices in self._by_line(members).items():
                row = Row(*key, fanout, len(indices), site=site.text, in_library=site.in_library)
                row.dtype = dtype_name(dtype)
                if is_random_state:
                    row.in_constructor = _is_in_constructor(self._births[indices[0]])
                row.elements = sum(map(self._nbytes.__getitem__, indices)) // dtype.size
                rows.append((self._filled(row, indices), [self._survey.arrays[i] for i in indices]))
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
        buffers, nbytes = self._survey.buffers, self._nbytes
        sizes = [buffers.owned[i] for i in indices]
        sharers = {n: self._sharers[i] for n, i in enumerate(indices) if i in self._sharers}
        shown = [nbytes[i] for i in indices]
        row.buffer_bytes, row.nbytes, row.graph_bytes = sum(sizes), sum(shown), 0
        for n, others in sharers.items():
            shown[n] += sum(nbytes[i] for i in others)
        row.spare_bytes = sum(a - b for a, b in zip(sizes, shown, strict=True) if a > b)
        row.pending = [buffers.sizes[i] for i in indices].count(None)
        if self._stacks:
            made = Counter[probe.Stack | None]()
            for i, amount in zip(indices, sizes, strict=True):
                made[self._births[i]] += amount
            newest = max(indices, key=lambda i: probe.order(self._survey.arrays[i]))
            row.stack = self._stacks.number_of(self._births[newest])
            row.shares = self._stacks.shares(made.items())
        lives = self._unless_read
        return LiveRow(
            row,
            [lives[i] for i in indices],
            sizes,
            {n: [lives[i] for i in others] for n, others in sharers.items()},
            witnesses((self._lives[i] for i in indices), len(indices)),
            self._roles[indices[0]] == "result",
        )


def _is_in_constructor(stack: probe.Stack | None) -> bool:
    return stack is not None and any(code.co_name == "__init__" for code, _ in stack.calls)


def _holders(unfolded: Iterable[Path]) -> dict[Key, tuple[tuple[int, ...], list[int]]]:
    """For each pattern of paths: its fanout, and the indices of those that have it."""
    paths: list[Path] = list(map(folded, unfolded))
    depth = max(map(len, paths), default=0)
    while True:
        members = defaultdict(list)
        for i, path in enumerate(paths):
            members[tuple([(step.pattern or step.text, step.via) for step in path[:depth]])].append(
                i
            )
        if len(members) <= _MOST_HOLDERS or depth <= 1:
            break
        depth = min(depth - 1, _SHORT_PATH)
    found = {}
    for steps, indices in members.items():
        same = zip(*(paths[i][:depth] for i in indices), strict=False)
        texts, kinds = zip(*steps, strict=True)
        found[texts, kinds] = tuple(len(set(map(id, each))) for each in same), indices
    return found
