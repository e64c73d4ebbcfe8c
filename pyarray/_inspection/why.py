"""What keeps an array or a holder alive, and what else keeps its buffers."""

from typing import Any, NamedTuple

import mlx.core as mx

from pyarray._arrays import graph
from pyarray._arrays.buffers import buffers_of
from pyarray._arrays.live import everything, is_live
from pyarray._base.errors import BadTypeError
from pyarray._base.paths import Path, spelled
from pyarray._cpython import collector, garbage
from pyarray._cpython.locking import lock
from pyarray._holders.arguments import holders_only
from pyarray._holders.code import compiled_body
from pyarray._holders.roots import Roots
from pyarray._holders.walk import Walk, used_by
from pyarray._model import loader
from pyarray._probe import probe

from .holder_search import Search

SHARES, PENDING, COMPILED = "shares a buffer", "pending graph", "compiled function"


class Way(NamedTuple):
    """A path that keeps something alive."""

    path: Path
    how: str = ""
    """How the path keeps the object alive, if it does not lead to the object itself."""

    @property
    def text(self) -> str:
        return f"{spelled(self.path)} ({self.how})" if self.how else spelled(self.path)


class _AllPaths(Search):
    """Walks everything, to find each way to some objects and not only the shortest."""

    def __init__(self, young: list[Any], arrays: list[mx.array], others: list[Any]) -> None:
        super().__init__(young, arrays, others, None)
        self._variables: Roots = []

    def visit(self, group: Roots) -> None:
        self._variables += group
        super().visit(group)

    def unfinished(self) -> bool:
        return True

    def is_worth_opening(self) -> bool:
        return True

    def name_random_state(self) -> None:
        """Name nothing as the random state: what looks like it may be anyone's key."""

    def ways_to(self, ids: set[int], inside: set[int]) -> list[tuple[int, Path]]:
        """Return a path to the ids for each variable and each direct holder not `inside`."""
        found = [(id(obj), path) for path, obj in self._variables if id(obj) in ids]
        for holder in self.walk.visited():
            for obj in () if id(holder) in inside else probe.held_by(holder):
                if id(obj) in ids:
                    self.paths.to(holder)
                    found.append((id(obj), self.paths.through(holder, obj)))
        return found


def keepers(arrays: list[mx.array]) -> list[tuple[Any, str]]:
    """Return what keeps these arrays' buffers without holding the arrays, and how."""
    ours = set(map(id, arrays))
    others = [array for array in everything() if id(array) not in ours]
    sizes, owners, _ = buffers_of(arrays + others)
    sharers = [
        a for a, owner in zip(others, owners[len(arrays) :], strict=True) if owner < len(arrays)
    ]
    found: list[tuple[object, str]] = [(array, SHARES) for array in sharers]
    pending = [a for a, size in zip(others, sizes[len(arrays) :], strict=True) if size is None]
    found += [(array, PENDING) for array in _needing(arrays + sharers, pending)]
    for function in probe.instances(probe.Transform):
        if compiled_body(function) and not ours.isdisjoint(_captured(function)):
            found.append((function, COMPILED))
    return found


def _needing(inputs: list[mx.array], pending: list[mx.array]) -> list[mx.array]:
    """Return the pending arrays whose graphs have one of the inputs. The search halves the list."""
    if not pending or not graph.inputs_among(inputs, pending):
        return []
    half = len(pending) // 2
    return _needing(inputs, pending[:half]) + _needing(inputs, pending[half:]) if half else pending


def _captured(compiled: object) -> set[int]:
    """Return the ids of the arrays that a compiled function reads beyond its inputs."""
    _, inputs, _, body = collector.referents(compiled)
    return {*map(id, used_by(body))} - {*map(id, probe.arrays_under([inputs]))}


def why(array: object, *, shared: bool = False) -> list[str]:
    """The paths that keep an array or a holder alive: one for each variable or direct holder.

    With `shared`, also what else keeps its buffers: holders and views of the arrays under it, other
    arrays on the same buffers, pending graphs and compiled functions.
    """
    return list(dict.fromkeys(way.text for way in ways_to(array, shared=shared)))


def ways_to(array: object, *, shared: bool) -> list[Way]:
    """Return what `why` lists, as data."""
    if not holders_only([array], "explain"):
        raise BadTypeError("why takes an MLX array or what holds one, not None.")
    if shared:
        loader.warn_if_missing("pending graphs that keep a buffer are left out", stacklevel=4)
    with lock, collector.paused():
        young = garbage.young_objects()
        arrays = list(filter(is_live, probe.arrays_under([array]))) if shared else []
        others = [(array, ""), *(keepers(arrays) if arrays else ())]
        finder = _AllPaths(young, arrays, others)
        finder.run([])
        ways = [Way(path) for _, path in finder.ways_to({id(array)}, set())]
        return ways + (_sharing(finder, array, others[1:]) if shared else [])


def _sharing(finder: _AllPaths, root: object, others: list[tuple[object, str]]) -> list[Way]:
    walk = Walk()
    inside = set(map(id, walk.visit([root])))
    parts = set(map(id, finder.arrays))  # And what is between them and the root, such as layers.
    for array in finder.arrays:
        holder = walk.parents[id(array)]
        while holder is not None and id(holder) not in parts:
            parts.add(id(holder))
            holder = walk.parents[id(holder)]
    parts.discard(id(root))
    ways = [Way(path, "holds part of it") for _, path in finder.ways_to(parts, inside)]
    how = {id(obj): reason for obj, reason in others}
    return ways + [Way(path, how[key]) for key, path in finder.ways_to(set(how), set())]
