"""Who holds each array: one walk forward from the roots, which stops once all are found."""

import datetime
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from itertools import chain
from types import FrameType, FunctionType, ModuleType
from typing import Any

import mlx.core as mx

from pyarray._arrays.graph import buffer_size
from pyarray._base.notebook import shell
from pyarray._base.weak import Table
from pyarray._cpython import garbage
from pyarray._holders.paths import Path, Paths, type_name
from pyarray._holders.walk import Walk, frame_of, is_numpy
from pyarray._native.probe import any_has_a_holder, held_by, is_array, is_globals

from . import roots
from .roots import Roots, root

RANDOM_STATE = root("mx.random.state")
_UNSEEN = "C code or an unfinished expression"
UNKNOWN = root(f"<{_UNSEEN}>", "unknown")
_UNSEARCHED = root(UNKNOWN[0].text, "unknown")

_LARGE = 4096
_CAPSULE = type(datetime.datetime_CAPI)


def _held_unless_large(large: list[object], obj: object) -> list[Any]:
    """A vocabulary or a data set can be most of the heap, so large containers are put off."""
    held = held_by(obj)
    if len(held) <= _LARGE:
        return held
    large.append(obj)
    return []


def _matter(arrays: list[mx.array]) -> bool:
    return len(arrays) >= 64 or sum(buffer_size(array) or 0 for array in arrays) >= 64 << 10


class Hurry:
    """What repeated searches remember, so that they seldom need to walk the whole heap."""

    def __init__(self, *, for_any_array: bool = False) -> None:
        self.for_any_array = for_any_array
        """Whether even a small or a new array is worth a long search."""
        self.evaluated: Container[int] = ()
        """The ids of what the running call evaluates, which often nothing holds but that call."""
        self.wants_opaque = False
        """Whether to walk on once every array is named, for what holds memory with no array."""
        self.places: list[Callable[[], Roots]] = [roots.mlx_frames]
        """Where else to look for what the user's variables do not reach."""
        self.paths = Table[Path]()
        """What became of the arrays that no root reached."""
        self._walks = self._searches_to_skip = 0

    def allows_a_walk(self, strays: list[mx.array]) -> bool:
        """Most strays are values in the middle of an expression, and are gone by the next time."""
        self._searches_to_skip -= 1
        old = [array for array in strays if self.paths.get(array) is _UNSEARCHED]
        if self._searches_to_skip >= 0 or not (strays if self.for_any_array else _matter(old)):
            return False
        self._walks += 1
        self._searches_to_skip = 2 ** (self._walks - 1) - 1
        return True


class Finder:
    """Walks until every array is named.

    Use it with the collector paused. `young` is from `garbage.young_objects`, and the other two are
    the caller's only lists of such objects since then. Each tuple in `others` starts with one more
    object to name.
    """

    def __init__(
        self,
        young: list[Any],
        arrays: list[mx.array],
        others: list[Any],
        *,
        exhaustive: bool = False,
    ) -> None:
        self.arrays = arrays
        self.found: list[mx.array] = []
        """The arrays in the order of their naming, best names first."""
        self.opaque: list[object] = []
        """Objects that keep a buffer alive with no array object in between."""
        self._capsules: list[object] = []
        self._missing = {*map(id, arrays), *(id(entry[0]) for entry in others)}
        self._keys = [a for a in arrays if a.shape == (2,) and a.dtype == mx.uint32]
        self._young, self._ours = young, [arrays, self._keys, *others]
        self._exhaustive = exhaustive
        self._opens_large = True
        self._namespaces: list[Any] = []
        self._large: list[object] = []
        self.walk = Walk(partial(_held_unless_large, self._large))
        self.paths = Paths(self.walk)
        if notebook := shell():
            # It reaches the notebook's history, which has better names of its own.
            self.walk.parents[id(notebook)] = None
            self.paths.name_root(notebook, "get_ipython()")

    def search(self, first: Roots) -> None:
        """Look wherever it takes to name every array."""
        self._search_near(first, None)
        if self._unfinished():
            self._name_garbage(young=True)
        self._search_far([])

    def search_quickly(self, first: Roots, hurry: Hurry) -> None:
        """Look where arrays usually are, and further only for those that are worth the time."""
        self._opens_large = False
        self._search_near(first, hurry)
        if hurry.for_any_array:
            self._opens_large = hurry.wants_opaque or self._may_be_found(hurry)
        else:
            self._opens_large = _matter(self._left())
        self._open_large()
        if self._unfinished() and self._opens_large:
            self._name_garbage(young=True)
        if hurry.allows_a_walk(self._left()) and self._may_be_found(hurry):
            strays = self._left()
            self._search_far(hurry.places)
            for array in strays:
                hurry.paths.set(array, self.paths.to(array))
        else:
            for array in self._left():
                hurry.paths.set(array, path := hurry.paths.get(array) or _UNSEARCHED)
                self._visit([(path, array)])

    def _may_be_found(self, hurry: Hurry) -> bool:
        """Whether a walk of the heap could name a stray. Asking is a hundred times quicker.

        A view can hold an array out of the collector's sight, so large strays get the walk anyway.
        """
        strays = self._left()
        if len(self._missing) > len(strays):  # Such as a compiled function.
            return True
        if not strays or _matter([array for array in strays if id(array) not in hurry.evaluated]):
            return bool(strays)
        if any(id(obj) in self._missing for _, obj in roots.library_frames()):
            return True
        return any_has_a_holder(strays, [self._young, *self._ours])

    def _search_near(self, first: Roots, hurry: Hurry | None) -> None:
        for group in chain([first], roots.near()):
            self._visit(group)
            if hurry and not hurry.wants_opaque and len(self._missing) <= len(self._random_keys()):
                break
        while classes := list(filter(roots.is_users_class, self._namespaces)):
            self._namespaces = [n for n in self._namespaces if not roots.is_users_class(n)]
            self._visit([entry for cls in classes for entry in roots.of_namespace(cls)])
        if not self._exhaustive:
            self._visit([(RANDOM_STATE, key) for key in self._random_keys()])
        for place in hurry.places if hurry else ():
            if self._unfinished():
                self._visit(place())
        self._pair_dlpack()

    def _random_keys(self) -> list[mx.array]:
        """Each thread has one, which only MLX's own code holds."""
        keys = [key for key in self._keys if id(key) in self._missing]
        return keys if len(keys) <= threading.active_count() else []

    def _search_far(self, fruitful: list[Callable[[], Roots]]) -> None:
        for place in self._far_places() if self._unfinished() else ():
            before = len(self.found)
            self._visit(place())
            if len(self.found) > before and place not in fruitful:
                fruitful.append(place)
            if not self._unfinished():
                return
        self._pair_dlpack()
        if self._unfinished():
            self._name_garbage(young=False)
        self._visit([(UNKNOWN, array) for array in self._left()])

    def _unfinished(self) -> bool:
        return self._exhaustive or bool(self._missing)

    def _left(self) -> list[mx.array]:
        return [array for array in self.arrays if id(array) in self._missing]

    def _far_places(self) -> Iterator[Callable[[], Roots]]:
        yield roots.mlx_frames
        yield from (partial(roots.of_namespace, module) for module in roots.mlx_modules())
        yield roots.library_frames
        yield lambda: [(root("sys.modules"), sys.modules)]
        yield lambda: [(root("get_ipython()"), part) for part in held_by(shell())]
        while self._namespaces:
            yield partial(roots.of_namespace, self._namespaces.pop())

    def _visit(self, group: Roots) -> None:
        self.on_roots(group)
        for path, obj in group:
            if id(obj) not in self.walk.parents:
                self.paths.name_root(obj, path)
        self._follow(self.walk.visit(obj for _, obj in group))
        self._open_large()

    def _open_large(self) -> None:
        while self._large and self._opens_large:
            container = self._large.pop()
            self._follow(self.walk.visit(held_by(container), container))

    def _follow(self, objects: Iterable[Any]) -> None:
        for obj in objects:
            cls = type(obj)
            if id(obj) in self._missing:
                self._missing.remove(id(obj))
                if is_array(obj):
                    self.found.append(obj)
            elif issubclass(cls, type | ModuleType) or is_globals(obj):
                self._namespaces.append(obj)
            elif cls is mx.ArrayAt or cls is mx.ArrayIterator:
                self.opaque.append(obj)
            elif cls is _CAPSULE and "dltensor" in repr(obj):
                self._capsules.append(obj)

    def _pair_dlpack(self) -> None:
        """A DLPack capsule holds an array object of its own, out of the collector's sight."""
        by_shape = defaultdict(list)
        for array in self._left() if self._capsules else ():
            by_shape[array.shape].append(array)
        while self._capsules:
            capsule = self._capsules.pop()
            view: Any = self.walk.parents[id(capsule)]
            is_plain_view = is_numpy(view) and type(view).__base__ is object
            shapes = [view.shape] if is_plain_view else list(by_shape)
            if arrays := next(filter(None, map(by_shape.get, shapes)), None):
                self._visit([(self.paths.to(capsule), arrays.pop())])

    def on_roots(self, group: Roots) -> None:
        """Called with each group of roots before it is walked."""

    def _name_garbage(self, *, young: bool) -> None:
        held, dead = garbage.split(self._young, self.walk.parents, self._ours, old_too=not young)
        if not young:
            holders = (obj for obj in held if not is_array(obj))
            self._visit([(root(f"<{type_name(obj)} in {_UNSEEN}>"), obj) for obj in holders])
        heads = [min(cycle, key=_rank) for cycle in garbage.cycles_above(self.arrays, dead)]
        self._visit([(root(f"<cycle>{_title(head)}", "cycle"), head) for head in heads])
        dead_ids = set(map(id, dead))
        self._visit([(root("<cycle>", "cycle"), a) for a in self._left() if id(a) in dead_ids])


def _rank(obj: object) -> tuple[int, str]:
    """Which member names a cycle best: an instance, then a function or frame, then a container."""
    return 0 if roots.is_users_class(type(obj)) else 2 if _title(obj) else 1, _title(obj)


def _title(obj: object) -> str:
    """The next step of a path names a function or a frame."""
    is_code = type(obj) is FunctionType or type(obj) is FrameType or frame_of(obj)
    return "" if is_code else f" -> {type_name(obj)}"
