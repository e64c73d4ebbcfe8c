"""Making a sample: every array, its holder, its line and its buffer."""

from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from pyarray._arrays import graph, registry
from pyarray._arrays.live import is_live
from pyarray._base.paths import Via
from pyarray._cpython import collector, garbage, process
from pyarray._cpython.locking import lock
from pyarray._holders.roots import Roots
from pyarray._model import loader
from pyarray._model.interface import Graph, Model
from pyarray._probe import probe
from pyarray._records.sample import Key, Row, Sample

from . import traces
from .census import census
from .holder_search import Search, SearchCache
from .lives import LiveRow, StableRows
from .rows import LiveSample, RowBuilder, by_holder
from .stacks import Stacks

# Reading copies each node, so a graph larger than this is read only once.
_MOST_NODES = 100_000
# Less can be scalars in compiled functions. More is worth a search for what has no array.
_LEAST_UNEXPLAINED = 64 << 10


class Ended(NamedTuple):
    """An evaluation that has just ended."""

    model: Model | None
    graph: Graph | None

    def roles(self, arrays: list[mx.array]) -> dict[int, str]:
        """Return each array's role by id: the evaluation's `result`, or a graph's `input`."""
        roles = self.model.roles(self.graph, arrays) if self.model else ()
        return dict(zip(map(id, arrays), roles, strict=False))


class Sampler:
    """Makes the samples of one program. Given `stacks`, they have lines, dates and traces."""

    def __init__(self, stacks: Stacks | None = None) -> None:
        self._stacks, self._stable = stacks, StableRows()
        self.without_arrays: set[int] = set()
        """The ids of large holders that had no array, shared by each `SearchCache`."""
        self._too_deep: Key | None = None
        self._unexplained, self._may_miss_arrays = 0, False

    def take(
        self,
        first: Roots | None = None,
        search_cache: SearchCache | None = None,
        *,
        after: Ended | None = None,
        with_rows: bool = True,
    ) -> LiveSample:
        """Take a sample.

        With a `search_cache`, it has only the arrays that the probe knows, and seeks their holders
        only in the usual places. With `after`, that evaluation's results have rows of their own.
        """
        # Our references would make another thread's scope skip these arrays, so it waits.
        with lock, collector.paused():
            young = garbage.young_objects()
            return probe.quietly(
                partial(self._take, young, first or [], search_cache, after, with_rows)
            )

    def _take(
        self,
        young: list[Any],
        first: Roots,
        search_cache: SearchCache | None,
        after: Ended | None,
        rows: bool,
    ) -> LiveSample:
        host = process.host_bytes()
        arrays = self._recorded() if search_cache else probe.instances(mx.array)
        arrays[:] = sorted(filter(is_live, arrays), key=probe.order)
        role = after.roles(arrays) if after else {}
        results = {key for key, each in role.items() if each == "result"}
        compiled = traces.worth_naming() if rows and not after else {}
        search = Search(
            young, arrays, [f for same in compiled.values() for f in same], search_cache
        )
        search.run(first, results)
        # A buffer that was held before is charged to what held it.
        found = sorted(search.found, key=lambda array: id(array) in results)
        paths, counted = list(map(search.paths.to, found)), census(found)
        stable = self._stable.rows.copy() if search_cache else []
        owned = zip(counted.buffers.owned, paths, strict=True)
        totals = counted.totals(
            carried=[each.row for each in stable],
            garbage_bytes=sum(size for size, path in owned if path[0].via is Via.CYCLE),
            host_bytes=host,
        )
        live = LiveSample(Sample(totals, []), [], counted, paths, [], search.optimizers)
        if rows:
            made = RowBuilder(live, self._stacks, [role.get(id(array)) for array in found]).all()
            live.members.extend(made)
            for each, members in made:
                each.row.in_module = id(members[0]) in search.in_modules
            self._read_graphs(made, after and after.graph)
            if search_cache:
                self._stable.consider(made)
            live.live_rows.extend([*stable, *(each for each, _ in made)])
            live.sample.rows = [each.dated() for each in live.live_rows]
            if not after:
                self._explain_the_rest(live.sample, search)
            live.sample.compiled = traces.described(compiled, search, self._stacks)
            live.sample.lost_captures = probe.lost_captures()
        search.learn()
        return live

    def forget_stable_rows(self) -> None:
        """Stop reusing rows.

        Call this where holders may have changed, since reused rows keep names.
        """
        self._stable = StableRows()

    def _recorded(self) -> list[mx.array]:
        """Return the arrays that the probe knows, less those in stable rows.

        This scans the heap only while it may lack some, since a scan takes longer than all the
        rest.
        """
        # Such as the one that a DLPack capsule makes for itself, but not a transform's stand-ins.
        if self._may_miss_arrays and not probe.is_tracing():
            known = probe.count_recorded()
            for array in probe.instances(mx.array):
                probe.remember(array)
            self._may_miss_arrays = probe.count_recorded() > known
        return self._stable.others()

    def _explain_the_rest(self, sample: Sample, search: Search) -> None:
        if (left := sample.unexplained_bytes) > self._unexplained * 5 // 4 + _LEAST_UNEXPLAINED:
            self._unexplained, self._may_miss_arrays = left, True
        if left > _LEAST_UNEXPLAINED:
            search.find_opaque()
        for (path, via), (fanout, members) in by_holder(
            map(search.paths.to, search.opaque)
        ).items():
            sample.rows.append(Row(path, via, fanout, opaque=len(members)))

    def _read_graphs(
        self, made: list[tuple[LiveRow, list[mx.array]]], evaluated: Graph | None
    ) -> None:
        """Measure each row's pending graph.

        A node or an input that several need counts for the first.
        """
        pending = [(each, arrays) for each, arrays in made if each.row.pending]
        if all(each.row.key != self._too_deep for each, _ in pending):
            self._too_deep = None
        if not pending:
            return
        groups = [arrays for _, arrays in pending]
        sizes = [None] * len(groups) if self._too_deep else graph.sizes(groups, evaluated)
        for (each, arrays), size in zip(pending, sizes, strict=True):
            row = each.row
            if not size:
                row.pending_nodes, row.graph_bytes, row.unread = None, None, loader.problem()
                continue
            row.pending_nodes, row.slices = size["operations"], size["slices"]
            row.graph_bytes = size["bytes"]
            if any(registry.postponed.get_all(arrays)):  # That graph is no fault of the program's.
                row.pending_nodes = row.slices = 0
            empty = [i for i, amount in enumerate(each.sizes) if not amount]
            for n, i in enumerate(empty):
                each.sizes[i] = (size["bytes"] + n) // len(empty)
            if size["operations"] > _MOST_NODES:
                self._too_deep = row.key
