"""Taking a sample: every array, its holder and its buffer."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from types import CodeType
from typing import NamedTuple

import mlx.core as mx

from pyarray._arrays import graph
from pyarray._base.sources import cite
from pyarray._cpython import collector, garbage, process
from pyarray._cpython.locking import lock
from pyarray._holders.paths import Path
from pyarray._holders.walk import is_array
from pyarray._native import probe

from .buffers import Buffers, buffers_of
from .census import add_up, is_live
from .code import compiled_body
from .finder import Finder, Hurry
from .roots import Roots
from .sample import MAX_GROUPS, Compiled, Group, Memory, Sample
from .tracer import Tracer

_MAX_NODES = 100_000

Key = tuple[tuple[str, ...], tuple[str, ...]]


class Survey(NamedTuple):
    """This does hold the arrays: keep only `sample`."""

    sample: Sample
    arrays: list[mx.array]
    paths: list[Path]
    buffers: Buffers


class Surveyor:
    """Takes samples of one program. With a tracer, they have birth sites and compile traces."""

    def __init__(self, tracer: Tracer | None = None, hurry: Hurry | None = None) -> None:
        self._tracer = tracer
        self.hurry = hurry
        self._births = 0
        self._too_deep: set[Key] = set()

    def survey(self, first: Roots | None = None) -> Survey:
        # Our references would make another thread's scope skip these arrays, so it waits.
        with lock, collector.paused():
            host, before = process.host_bytes(), probe.births()
            young = garbage.young_objects()
            arrays = probe.instances(mx.array, probe.Transform)
            transforms = [obj for obj in arrays if not is_array(obj)]
            arrays[:] = filter(is_live, arrays)
            finder = Finder(young, arrays, transforms)
            if self.hurry:
                finder.search_quickly(first or [], self.hurry)
            else:
                finder.search(first or [])
            paths = list(map(finder.paths.to, finder.found))
            buffers = buffers_of(finder.found)
            totals = _totals(paths, buffers, host)
            groups = self._group(finder, paths, buffers)
            sample = Sample(totals, groups, self._compiled(finder, transforms))
        self._births = probe.births()
        if self._tracer:
            self._tracer.unseen += self._births - before
        return Survey(sample, finder.found, paths, buffers)

    def _group(self, finder: Finder, paths: list[Path], buffers: Buffers) -> list[Group]:
        paths = paths + list(map(finder.paths.to, finder.opaque))
        members = _by_pattern(paths)
        reader = graph.Reader() if None in buffers.sizes else None
        groups = []
        for key, indices in members.items():
            steps = zip(*(paths[i] for i in indices), strict=False)
            fanout = tuple(len(set(map(id, same))) for same in steps)[: len(key[0])]
            group = Group(*key, fanout)
            arrays = {i: finder.found[i] for i in indices if i < len(buffers.sizes)}
            pending = [array for i, array in arrays.items() if buffers.sizes[i] is None]
            group.arrays, group.opaque = len(arrays), len(indices) - len(arrays)
            group.buffer_bytes = sum(map(buffers.owned.__getitem__, arrays))
            group.nbytes = sum(array.nbytes for array in arrays.values())
            group.elements = sum(array.size for array in arrays.values())
            group.pending = len(pending)
            if pending and reader:
                group.pending_nodes = self._count_nodes(reader, key, pending)
            else:
                self._too_deep.discard(key)
            if tracer := self._tracer:
                name = next(step.key for step in paths[indices[0]][::-1] if not step.pattern)
                updated = pending and tracer.update_of(pending, name, self._births)
                group.site = updated or tracer.site_of(pending) or tracer.site_of(arrays.values())
            groups.append(group)
        return groups

    def _count_nodes(self, reader: graph.Reader, key: Key, pending: list[mx.array]) -> int | None:
        """Reading a node costs 3 us and 700 bytes, so a huge graph is read only once."""
        text = None if key in self._too_deep else reader.export(pending, {})
        nodes = None if text is None else text.count("shape=rectangle")
        if nodes and nodes > _MAX_NODES:
            self._too_deep.add(key)
        return nodes

    def _compiled(self, finder: Finder, transforms: Iterable[object]) -> list[Compiled]:
        if not self._tracer:
            return []
        names: dict[CodeType, Counter[str]] = {}
        for transform in transforms:
            if body := compiled_body(transform):
                paths = names.setdefault(body, Counter({f"{body.co_name}()": 0}))
                if id(transform) in finder.walk.parents:
                    paths["".join(s.pattern or s.text for s in finder.paths.to(transform))] += 1
        self._tracer.bodies = set(names)
        return [
            Compiled(
                paths.most_common(1)[0][0], cite(body.co_filename, body.co_firstlineno), traces
            )
            for body, paths in names.items()
            if (traces := self._tracer.traces[body])
        ]


def _by_pattern(paths: list[Path]) -> dict[Key, list[int]]:
    """Too many patterns are cut shorter, until few enough are left."""
    depth = max(map(len, paths), default=0)
    while True:
        members = defaultdict(list)
        for i, path in enumerate(paths):
            steps = path[:depth]
            key = tuple([s.pattern or s.text for s in steps]), tuple([s.via for s in steps])
            members[key].append(i)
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
        process.resident_bytes(),
        host,
    )
