"""Taking a sample: every array, its holder and its buffer."""

import copy
from collections import Counter, defaultdict
from functools import partial
from types import CodeType
from typing import Any, NamedTuple

import mlx.core as mx

from pyarray._arrays import graph
from pyarray._base.sources import cite
from pyarray._cpython import collector, garbage, process
from pyarray._cpython.locking import lock
from pyarray._holders.code import compiled_body, compiles
from pyarray._holders.paths import Path, folded, pattern
from pyarray._holders.roots import Roots
from pyarray._native import probe
from pyarray._native.model import loader

from .buffers import Buffers, buffers_of
from .census import add_up, is_live
from .sample import MAX_GROUPS, Compiled, Group, Key, Memory, Sample
from .search import Hurry, Search
from .sites import site_of_calls, site_of_stack
from .stacks import Calls, Stacks

# Reading copies each node, so a graph larger than this is read only once.
_MAX_NODES = 100_000
# How many of a group's arrays stand for it in its `lives`.
_WITNESSES = 16
# A function or two is traced for most programs' first shapes, and is not worth a search.
_FEW_TRACES = 2

_LEAST_UNOWNED = 64 << 10

Traced = list[tuple[Any, int, int, Calls]]


class Survey(NamedTuple):
    """This does hold the arrays: keep only `sample`."""

    sample: Sample
    arrays: list[mx.array]
    paths: list[Path]
    buffers: Buffers


class Surveyor:
    """Takes samples of one program. While the probe records, they have sites, dates and traces."""

    def __init__(self, hurry: Hurry | None = None, stacks: Stacks | None = None) -> None:
        self._stacks = stacks
        self.hurry = hurry
        """With one, only the arrays that the probe knows of are listed, and found where usual."""
        self.witnesses: dict[Key, list[probe.Life]] = {}
        """Those of the latest sample, which go on changing."""
        self.unwanted: set[int] = set()
        self._too_deep: Key | None = None
        self._unowned, self._may_miss_arrays = 0, False

    def thorough(self) -> "Surveyor":
        """One with no hurry, whose samples leave this one as it is."""
        other = copy.copy(self)
        other.hurry = None
        return other

    def survey(self, first: Roots | None = None, *, grouped: bool = True) -> Survey:
        """Unless `grouped`, the sample has only its totals."""
        # Our references would make another thread's scope skip these arrays, so it waits.
        with lock, collector.paused():
            young = garbage.young_objects()
            return probe.quietly(partial(self._survey, young, first or [], grouped))

    def _survey(self, young: list[Any], first: Roots, grouped: bool) -> Survey:
        host = process.host_bytes()
        arrays = self._arrays()
        arrays[:] = sorted(filter(is_live, arrays), key=probe.order)
        retraced = _retraced() if grouped else {}
        functions = [entry for entries in retraced.values() for entry in entries]
        finder = Search(young, arrays, functions, self.hurry)
        finder.run(first, self.unwanted)
        paths = list(map(finder.paths.to, finder.found))
        buffers = buffers_of(finder.found)
        totals = _totals(paths, buffers, host)
        if totals.unowned_bytes > self._unowned * 5 // 4 + _LEAST_UNOWNED:
            self._unowned, self._may_miss_arrays = totals.unowned_bytes, True
        if totals.unowned_bytes > _LEAST_UNOWNED:
            finder.find_opaque()
        finder.learn()
        compiled = [_compiled(*each, finder, self._stacks) for each in retraced.items()]
        sample = Sample(totals, self._group(finder, paths, buffers) if grouped else [], compiled)
        sample.lost_captures = probe.lost_captures()
        return Survey(sample, finder.found, paths, buffers)

    def _arrays(self) -> list[mx.array]:
        """A scan of the heap takes longer than all the rest, so a hurried survey avoids it."""
        if not self.hurry:
            return probe.instances(mx.array)
        # Such as the one that a DLPack capsule makes for itself, but not a transform's stand-ins.
        if self._may_miss_arrays and not probe.is_tracing():
            known = len(probe.recorded())
            for array in probe.instances(mx.array):
                probe.remember(array)
            self._may_miss_arrays = len(probe.recorded()) > known
        return probe.recorded()

    def _group(self, finder: Search, paths: list[Path], buffers: Buffers) -> list[Group]:
        paths = list(map(folded, paths + list(map(finder.paths.to, finder.opaque))))
        groups, pending, self.witnesses = [], {}, {}
        for key, indices in by_pattern(paths).items():
            steps = zip(*(paths[i] for i in indices), strict=False)
            fanout = tuple(len(set(map(id, same))) for same in steps)[: len(key[0])]
            group = Group(*key, fanout)
            arrays = {i: finder.found[i] for i in indices if i < len(buffers.sizes)}
            lazy = [array for i, array in arrays.items() if buffers.sizes[i] is None]
            group.arrays, group.opaque = len(arrays), len(indices) - len(arrays)
            group.buffer_bytes = sum(map(buffers.owned.__getitem__, arrays))
            group.nbytes = sum(array.nbytes for array in arrays.values())
            group.elements = sum(array.size for array in arrays.values())
            group.pending = len(lazy)
            newest = max(lazy or arrays.values(), key=probe.order, default=None)
            stack = None if newest is None else probe.birth_stack(newest)
            group.site, group.in_library = site_of_stack(stack)
            if self._stacks:
                made = ((probe.birth_stack(a), buffers.owned[i]) for i, a in arrays.items())
                group.stack, group.shares = self._stacks.number_of(stack), self._stacks.shares(made)
            self.witnesses[key] = _witnesses(list(arrays.values()))
            if len(self.witnesses[key]) >= min(2, len(arrays)):
                group.lives = dates(self.witnesses[key])
            groups.append(group)
            if lazy:
                pending[key] = group, lazy
        self._count_nodes(pending)
        return groups

    def _count_nodes(self, pending: dict[Key, tuple[Group, list[mx.array]]]) -> None:
        """A node that several groups need counts for the first."""
        if self._too_deep not in pending:
            self._too_deep = None
        if not pending:
            return
        lazy = [arrays for _, arrays in pending.values()]
        sizes = [None] * len(lazy) if self._too_deep else graph.sizes(lazy)
        for (key, (group, _)), size in zip(pending.items(), sizes, strict=True):
            group.pending_nodes = size["operations"] if size else None
            group.unread = None if size else loader.problem()
            if size and size["operations"] > _MAX_NODES:
                self._too_deep = key


def _witnesses(arrays: list[mx.array]) -> list[probe.Life]:
    """The lives of the oldest and the newest that were seen to be made, and of some in between."""
    seen = sorted(filter(probe.order, arrays), key=probe.order)
    if len(seen) > _WITNESSES:
        seen = [seen[i * (len(seen) - 1) // (_WITNESSES - 1)] for i in range(_WITNESSES)]
    return list(filter(None, map(probe.life, seen)))


def dates(lives: list[probe.Life]) -> list[tuple[int, ...]]:
    return [(life.born, life.evaluation, life.used) for life in lives]


def _retraced() -> dict[CodeType, Traced]:
    """The live compiled functions that were traced more than a few times, by their body."""
    by_body = defaultdict(list)
    for entry in probe.traced():
        if body := compiled_body(entry[0]):
            by_body[body].append(entry)
    often = [body for body in by_body if sum(entry[1] for entry in by_body[body]) > _FEW_TRACES]
    if not often or not compiles():
        return {}
    return {body: by_body[body] for body in sorted(often, key=_definition)}


def _definition(body: CodeType) -> str:
    return cite(body.co_filename, body.co_firstlineno)


def _compiled(body: CodeType, entries: Traced, finder: Search, stacks: Stacks | None) -> Compiled:
    functions, traces, operations, calls = zip(*entries, strict=True)
    holders = Counter({f"{body.co_name}()": 0})
    for function in functions:
        if id(function) in finder.walk.parents:
            holders[pattern(folded(finder.paths.to(function)))] += 1
    holder = max(sorted(holders), key=holders.__getitem__)
    call = calls[traces.index(max(traces))]
    stack = stacks.number(call) if stacks else None
    return Compiled(
        holder, _definition(body), sum(traces), sum(operations), *site_of_calls(call), stack
    )


def _key(steps: Path) -> Key:
    return tuple([step.general for step in steps]), tuple([step.via for step in steps])


def by_pattern(paths: list[Path]) -> dict[Key, list[int]]:
    """Too many patterns are cut shorter, until few enough are left."""
    depth = max(map(len, paths), default=0)
    while True:
        members = defaultdict(list)
        for i, path in enumerate(paths):
            members[_key(path[:depth])].append(i)
        if len(members) <= MAX_GROUPS or depth <= 1:
            return members
        depth = min(depth - 1, 8)


def _totals(paths: list[Path], buffers: Buffers, host: int) -> Memory:
    totals = add_up(buffers)
    in_cycles = sum(
        n for n, path in zip(buffers.owned, paths, strict=True) if path[0].via == "cycle"
    )
    return Memory(
        totals.arrays,
        totals.held_bytes - in_cycles,
        in_cycles,
        totals.unowned_bytes,
        totals.active_bytes,
        totals.cache_bytes,
        totals.peak_bytes,
        probe.process_bytes(),
        host,
    )
