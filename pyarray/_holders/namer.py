"""Finding who holds an object, by one walk forward from the program's variables."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from pyarray._base.notebook import shell
from pyarray._base.paths import Path, StepKind, Via, brief
from pyarray._probe.probe import held_by

from . import roots
from .pathfinder import Paths
from .roots import Roots
from .walk import Walk

# A vocabulary or a data set can be most of the heap, so what holds this many objects is put off.
_LARGE = 4096
# An error should come at once, even beside a data set.
_MOST_FOR_AN_ERROR = 100_000
_LEFTOVERS = Via.HISTORY, Via.EXCEPTION
# Steps that a person could not type.
_INDIRECT = StepKind.VARIABLE, StepKind.OBJECT


class Namer:
    """Finds paths to the objects that have the `wanted` ids.

    It opens the large holders whose ids are in `without_arrays` only when told to.
    """

    def __init__(self, wanted: Iterable[int], without_arrays: Container[int] = ()) -> None:
        self.missing = set(wanted)
        self._without_arrays, self._put_off = without_arrays, list[object]()
        self.walk = Walk(partial(_held_unless_large, self._put_off, without_arrays))
        self.paths = Paths(self.walk)
        if notebook := shell():
            # It reaches the notebook's history, which has better names of its own.
            self.walk.parents[id(notebook)] = None
            self.paths.name_root(notebook, "get_ipython()")

    def visit(self, group: Roots) -> None:
        for path, obj in group:
            if id(obj) not in self.walk.parents:
                self.paths.name_root(obj, path)
        self.follow(self.walk.visit(obj for _, obj in group))

    def open_large(self, *, even_without_arrays: bool) -> None:
        closed = []
        while self._put_off:
            if (
                id(holder := self._put_off.pop()) in self._without_arrays
                and not even_without_arrays
            ):
                closed.append(holder)
            else:
                self.follow(self.walk.visit(held_by(holder), holder))
        self._put_off += closed

    def follow(self, objects: Iterable[Any]) -> None:
        for obj in islice(objects, _MOST_FOR_AN_ERROR):
            self.missing.discard(id(obj))
            if not self.missing:
                return

    def weigh(self, found: Iterable[object]) -> tuple[set[int], set[int]]:
        """Return the ids of the large holders with nothing found, and of all with something."""
        parents, with_arrays, weights = self.walk.parents, set[int](), Counter[int]()
        if len(parents) <= _LARGE:
            return set(), set()
        for obj in found:
            while (obj := parents[id(obj)]) is not None and id(obj) not in with_arrays:
                with_arrays.add(id(obj))
        for key, parent in reversed(parents.items()):
            weights[id(parent)] += weights[key] + 1
        return {
            key for key, weight in weights.items() if weight > _LARGE
        } - with_arrays, with_arrays


def _held_unless_large(
    put_off: list[object], without_arrays: Container[int], obj: Any
) -> list[Any]:
    cls = type(obj)
    is_long = (cls is list or cls is dict or cls is tuple) and len(obj) > _LARGE
    if not is_long and id(obj) not in without_arrays and len(held := held_by(obj)) <= _LARGE:
        return held
    put_off.append(obj)
    return []


def _usual_roots(first: Roots) -> Iterator[Roots]:
    yield first
    for group in roots.near([]):
        yield [(path, obj) for path, obj in group if path[0].via not in _LEFTOVERS]
    yield roots.mlx_frames()


def paths_to(ids: set[int], cls: type = object) -> dict[int, Path]:
    """Return the path from a variable to each instance of `cls` that has one of these ids."""
    namer = Namer(ids)
    for group in _usual_roots([]):
        if not namer.missing:
            break
        namer.visit(group)
    found = (obj for obj in namer.walk.visited() if id(obj) in ids and issubclass(type(obj), cls))
    return {id(obj): brief(namer.paths.to(obj)) for obj in found}


def holder_of(target: object, first: Roots) -> Path | None:
    """Return the target's holder as an error names it.

    A container says more than a variable does, but a closure or a frame says less.
    """
    namer = Namer([id(target)])
    for group in _usual_roots(first):
        namer.visit([(path, obj) for path, obj in group if obj is not target])
        if namer.missing:
            namer.open_large(even_without_arrays=True)
        path = None if namer.missing else namer.paths.to(target)
        variable = next((name for name, obj in group if obj is target), None)
        is_hidden = not path or any(step.kind in _INDIRECT for step in path[1:])
        if best := (variable or path) if is_hidden else path:
            return brief(best)
    return None
