"""A holder for every array: where to look, and for how long."""

import copy
import datetime
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Set
from functools import partial
from itertools import chain
from types import FrameType, FunctionType, ModuleType
from typing import Any

import mlx.core as mx

from pyarray._arrays.graph import buffer_size
from pyarray._base.notebook import shell
from pyarray._base.paths import Path, StepKind, Via, root, unnamed
from pyarray._base.weak import Table
from pyarray._cpython import garbage
from pyarray._holders import roots
from pyarray._holders.namer import Namer
from pyarray._holders.pathfinder import module_class, type_name
from pyarray._holders.roots import Roots
from pyarray._holders.walk import frame_of, is_numpy, known_class
from pyarray._lifetime import pins
from pyarray._probe.probe import containers_of, counters, held_by, is_array, is_globals, order
from pyarray._records.sample import RANDOM_STATE

_UNSEEN = "C code or an unfinished expression"
UNKNOWN = unnamed(_UNSEEN, Via.UNKNOWN)
_UNSEARCHED = unnamed(_UNSEEN, Via.UNKNOWN)  # Equal, but told apart by its identity.

_NAMESPACES = (type, ModuleType)
_CAPSULE = type(datetime.datetime_CAPI)
# Fewer strays, and smaller ones, could not be a finding.
_STRAYS_THAT_MATTER, _BYTES_THAT_MATTER = 64, 64 << 10
_TICKS_OF_AN_EXPRESSION = 16
# Each level takes a scan of the heap, and this many take about as long as a walk of it.
_MOST_LEVELS = 8


def _matter(arrays: list[mx.array]) -> bool:
    if len(arrays) >= _STRAYS_THAT_MATTER:
        return True
    return sum(buffer_size(array) or 0 for array in arrays) >= _BYTES_THAT_MATTER


class SearchCache:
    """What repeated searches remember, so that they seldom need to walk the whole heap."""

    def __init__(
        self, without_arrays: set[int], *, at_once: bool = False, for_any_size: bool = False
    ) -> None:
        self.without_arrays = without_arrays
        """The ids of large holders that had no array. Searches of one program can share it."""
        self._at_once = at_once
        """Whether an array is worth a long search the first time that it is not found."""
        self._for_any_size = for_any_size
        self.places: list[Callable[[], Roots]] = [roots.mlx_frames]
        """Where else to look for what the user's variables do not reach."""
        self.paths = Table[Path]()
        """The path of each array that no root reached, or a mark that it was not searched for."""
        self._walks = self._searches_to_skip = 0
        self._stays_near = False

    def staying_near(self) -> "SearchCache":
        """Return a cache that shares what this one knows, and never looks anywhere new."""
        other = copy.copy(self)
        other._stays_near = True
        return other

    def cares_for(self, strays: list[mx.array]) -> bool:
        return not self._stays_near and (bool(strays) if self._for_any_size else _matter(strays))

    def allows_a_walk(self, strays: list[mx.array]) -> bool:
        """Whether to walk the whole heap now for these arrays, which the usual roots do not reach.

        Most such arrays are values in the middle of an expression, and are gone by the next search.
        """
        self._searches_to_skip -= 1
        old = [array for array in strays if self.paths.get(array) is _UNSEARCHED]
        if self._searches_to_skip >= 0 or not self.cares_for(strays if self._at_once else old):
            return False
        self._walks += 1
        self._searches_to_skip = 2 ** (self._walks - 1) - 1
        return True


class Search(Namer):
    """A walk that goes on until every array has a holder.

    Use it with the collector paused. `young` is from `garbage.young_objects`, and the other two are
    the caller's only lists of such objects since then. Each tuple in `others` starts with one more
    object to name.
    """

    def __init__(
        self,
        young: list[Any],
        arrays: list[mx.array],
        others: list[Any],
        search_cache: SearchCache | None,
    ) -> None:
        wanted = chain(map(id, arrays), (id(entry[0]) for entry in others))
        super().__init__(wanted, search_cache.without_arrays if search_cache else ())
        self.arrays, self._search_cache, self._is_thorough = arrays, search_cache, not search_cache
        self.found: list[mx.array] = []
        """The arrays in the order of their naming, best names first."""
        self.opaque: list[object] = []
        """Objects that keep a buffer alive with no array object in between."""
        self.in_modules: set[int] = set()
        """The ids of the objects that an `nn.Module` on the walk holds directly."""
        self.optimizers: list[object] = []
        self._capsules: list[object] = []
        self._keys = [a for a in arrays if a.dtype == mx.uint32 and a.shape == (2,)]
        self._young, self._ours = young, [arrays, self._keys, *others]
        self._namespaces: list[Any] = []
        self._near = roots.near([(root(label), obj) for label, obj in pins.kept_alive()])

    def run(self, first: Roots, unwanted: Set[int] = frozenset()) -> None:
        """Name the arrays. With a search cache, look only where arrays usually are.

        It never goes far for the `unwanted` ids.
        """
        for group in chain([first], self._near):
            self.visit(group)
            if not self.unfinished() or (self._search_cache and self._lacks_only_keys()):
                break
        self._visit_classes()
        self.name_random_state()
        if self._search_cache:
            self._go_on_if_worth_it(self._search_cache, unwanted)
            return
        self._pair_dlpack()
        if self.unfinished():
            self._name_garbage(young=True)
        self._search_far([])

    def find_opaque(self) -> None:
        """Walk on after every array is named, to find objects that hold a buffer with no array."""
        for group in self._near:
            self.visit(group)
        self._visit_classes()
        self.open_large(even_without_arrays=self._is_thorough)

    def learn(self) -> None:
        """Tell the search cache which large holders had no array, to leave them closed."""
        if self._search_cache:
            without_arrays, with_arrays = self.weigh(chain(self.found, self.opaque))
            self._search_cache.without_arrays |= without_arrays
            self._search_cache.without_arrays -= with_arrays

    def _go_on_if_worth_it(self, search_cache: SearchCache, unwanted: Set[int]) -> None:
        for place in search_cache.places:
            if self.missing:
                self.visit(place())
        self._pair_dlpack()

        def strays() -> list[mx.array]:
            return [array for array in self._left() if id(array) not in unwanted]

        if search_cache.cares_for(strays()):
            self.open_large(even_without_arrays=False)
            self._pair_dlpack()
            if strays():
                self._name_garbage(young=True)
        left = set(self.missing)  # A list of the arrays would pass for their holder.
        is_searching = search_cache.allows_a_walk(strays()) and self._needs_a_walk()
        if is_searching:
            self._is_thorough = True
            self._search_far(search_cache.places)
        for array in (array for array in self.arrays if id(array) in left) if left else ():
            if not is_searching:
                self.visit([(search_cache.paths.get(array) or _UNSEARCHED, array)])
            search_cache.paths.set(array, self.paths.to(array))

    def _needs_a_walk(self) -> bool:
        """Whether a walk of the heap could name a missing array. This is far quicker than the walk.

        It names those that are in the lists and dicts of an unfinished expression. A view can hold
        an array out of the collector's sight, so other large arrays get the walk anyway, unless
        they were only just made.
        """
        # What is missing and no array is a compiled function.
        if len(self.missing) > len(self._left()) or (outermost := self._outermost()) is None:
            return True
        self.visit([(_held_by_c(obj), obj) for obj in outermost])
        long_ago = counters().ticks - _TICKS_OF_AN_EXPRESSION
        return _matter([array for array in self._left() if order(array) < long_ago])

    def _outermost(self) -> list[Any] | None:
        """Return the outermost lists and dicts around the missing arrays.

        It is None if a variable or any other object may lead to one of those arrays.
        """
        variables = {id(obj) for _, obj in roots.library_frames()}
        levels: list[list[Any]] = [self._left()]
        while variables.isdisjoint(map(id, levels[-1])) and len(levels) < _MOST_LEVELS:
            around = containers_of(levels[-1], [self._young, *self._ours, *levels])
            if around is None:
                break
            if not around:
                inner = {id(obj) for level in levels[2:] for c in level for obj in held_by(c)}
                return [obj for level in levels[1:] for obj in level if id(obj) not in inner]
            levels.append(around)
        return None

    def _visit_classes(self) -> None:
        while classes := list(filter(roots.is_users_class, self._namespaces)):
            self._namespaces = [n for n in self._namespaces if not roots.is_users_class(n)]
            self.visit([entry for cls in classes for entry in roots.of_namespace(cls)])

    def _random_keys(self) -> list[mx.array]:
        """Return the unnamed arrays that look like MLX's random state. Each thread has one."""
        keys = [key for key in self._keys if id(key) in self.missing]
        return keys if len(keys) <= threading.active_count() else []

    def _lacks_only_keys(self) -> bool:
        return len(self.missing) <= len(self._random_keys())

    def name_random_state(self) -> None:
        self.visit([(RANDOM_STATE, key) for key in self._random_keys()])

    def _search_far(self, with_arrays: list[Callable[[], Roots]]) -> None:
        if self.unfinished():
            self.open_large(even_without_arrays=True)
        for place in self._far_places() if self.unfinished() else ():
            before = len(self.found)
            self.visit(place())
            if len(self.found) > before and place not in with_arrays:
                with_arrays.append(place)
            if not self.unfinished():
                return
        self._pair_dlpack()
        if self.unfinished():
            self._name_garbage(young=False)
        self.visit([(UNKNOWN, array) for array in self._left()])

    def unfinished(self) -> bool:
        return bool(self.missing)

    def is_worth_opening(self) -> bool:
        """Whether to read large containers. That is not done for MLX's random state alone."""
        return not self._lacks_only_keys()

    def _left(self) -> list[mx.array]:
        return [array for array in self.arrays if id(array) in self.missing] if self.missing else []

    def _far_places(self) -> Iterator[Callable[[], Roots]]:
        yield roots.mlx_frames
        yield from (partial(roots.of_namespace, module) for module in roots.mlx_modules())
        yield roots.library_frames
        yield lambda: [(root("sys.modules"), sys.modules)]
        yield lambda: [(root("get_ipython()"), part) for part in held_by(shell())]
        while self._namespaces:
            yield partial(roots.of_namespace, self._namespaces.pop())

    def visit(self, group: Roots) -> None:
        # A compiled step's `state` is a list of an optimizer's own, and a worse name for it.
        if optimizers := [
            (p, obj) for p, obj in group if issubclass(type(obj), _optimizer_class())
        ]:
            super().visit(optimizers)
        super().visit(group)
        if self._is_thorough and self.is_worth_opening():
            self.open_large(even_without_arrays=True)

    def follow(self, objects: Iterable[Any]) -> None:
        missing, module, optimizer = self.missing, module_class(), _optimizer_class()
        for obj in objects:
            cls = type(obj)
            if id(obj) in missing:
                missing.remove(id(obj))
                if is_array(obj):
                    self.found.append(obj)
            elif issubclass(cls, _NAMESPACES) or is_globals(obj):
                self._namespaces.append(obj)
            elif issubclass(cls, module):
                self.in_modules.update(map(id, dict.values(obj)))
            elif issubclass(cls, optimizer):
                self.optimizers.append(obj)
            elif cls is mx.ArrayAt or cls is mx.ArrayIterator:
                self.opaque.append(obj)
            elif cls is _CAPSULE and "dltensor" in repr(obj):
                self._capsules.append(obj)

    def _pair_dlpack(self) -> None:
        """Name the arrays that DLPack capsules hold, which the collector cannot see."""
        by_shape = defaultdict(list)
        for array in self._left() if self._capsules else ():
            by_shape[array.shape].append(array)
        while self._capsules:
            capsule = self._capsules.pop()
            view: Any = self.walk.parents[id(capsule)]
            is_plain_view = is_numpy(view) and type(view).__base__ is object
            shapes = [view.shape] if is_plain_view else list(by_shape)
            if arrays := next(filter(None, map(by_shape.get, shapes)), None):
                self.visit([(self.paths.to(capsule), arrays.pop())])

    def _name_garbage(self, *, young: bool) -> None:
        held, dead = garbage.split(self._young, self.walk.parents, self._ours, old_too=not young)
        if not young:
            holders = (obj for obj in held if not is_array(obj))
            self.visit([(_held_by_c(obj), obj) for obj in holders])
        heads = [min(cycle, key=_rank) for cycle in garbage.cycles_above(self.arrays, dead)]
        self.visit([(_cycle(_title(head)), head) for head in heads])
        dead_ids = set(map(id, dead))
        self.visit([(_cycle(""), a) for a in self._left() if id(a) in dead_ids])


def _optimizer_class() -> Any:
    return known_class("mlx.optimizers.optimizers", "Optimizer")


def _held_by_c(obj: object) -> Path:
    return unnamed(f"{type_name(obj)} in {_UNSEEN}")


def _cycle(title: str) -> Path:
    return root(title, Via.CYCLE, StepKind.CYCLE)


def _rank(obj: object) -> tuple[int, str]:
    """Return a sort key for naming a cycle: an instance, a function or frame, then a container."""
    return 0 if roots.is_users_class(type(obj)) else 2 if _title(obj) else 1, _title(obj)


def _title(obj: object) -> str:
    """Return the class name of a cycle's member, or "" for code, which the next step names."""
    is_code = type(obj) is FunctionType or type(obj) is FrameType or frame_of(obj)
    return "" if is_code else type_name(obj)
