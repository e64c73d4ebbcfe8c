"""Finding where the references to some arrays are: in this thread's frames, or in which objects."""

import gc
import inspect
import sys
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from itertools import chain, compress, islice, repeat
from operator import gt, sub
from types import FrameType
from typing import Any

import mlx.core as mx

from pyarray._cpython import heap
from pyarray._cpython.frames import is_function, package_of, stack, variables
from pyarray._holders.walk import Walk, held_by, is_globals, is_running

_BUFFER = type(gc.get_referents(memoryview(b""))[0])
# A bound method can be running in another thread with no reference but its own.
_UNSAFE_HOLDERS = {id(_BUFFER), id(type(mx.array.tolist.__get__(0)))}
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_NEARBY = 2000


def among(ids: Container[int], holders: Iterable[object]) -> Iterator[int]:
    """Lazily, an id for each reference from the holders to one of `ids`."""
    return filter(ids.__contains__, map(id, chain.from_iterable(map(gc.get_referents, holders))))


class Search:
    """Looks in ever costlier places until every reference to `arrays` has been found."""

    def __init__(self, arrays: list[mx.array], ids: list[int], hopeless: int) -> None:
        self.in_frames = Counter[int]()
        self.holders: list[object] = []
        """Apart from `arrays` itself."""
        self.viewed: set[int] = set()
        self.ids, self._large = set(ids), list[object]()
        self._found, seen, missing, total = Counter[int](), {id(arrays)}, self.ids, -1
        for objects in self._places(list(stack(sys._getframe(2)))):
            met = {id(h): h for h in heap.referring_to(missing, objects) if id(h) not in seen}
            seen.update(met)
            views = [holder for holder in met.values() if type(holder) is _BUFFER]
            # A running generator's variables count with the frames, or are another thread's.
            safe = [
                h for h in met.values() if id(type(h)) not in _UNSAFE_HOLDERS and not is_running(h)
            ]
            self.viewed.update(among(self.ids, views))
            self._found.update(among(self.ids, safe))
            self.holders += safe
            if total == (total := self._found.total() + len(self.viewed)):
                continue
            # `arrays` and the call each add one.
            unknown = map(sub, map(sys.getrefcount, arrays), map(self._found.get, ids, repeat(0)))
            missing = set(compress(ids, map(gt, unknown, repeat(2)))) - self.viewed - {hopeless}
            if not missing:
                break

    def _places(self, frames: list[FrameType]) -> Iterator[Iterable[Any]]:
        """Where references may be, cheapest first. Counts those in frames as it goes."""
        # The code that called pyarray most often has them all.
        first = next((i for i, f in enumerate(frames) if package_of(f) != "pyarray"), 0)
        frames.insert(0, frames.pop(first))
        roots: list[object] = []
        for start in chain([0], range(1, len(frames), 8)):
            nearby: list[object] = []
            for frame in frames[start : start + 8] if start else frames[:1]:
                nearby += filter(self._is_holder, self._read(frame))
            roots += nearby
            yield nearby
        yield heap.collected(0)
        walk = Walk(lambda obj: held_by(obj) if self._is_holder(obj) else ())
        yield list(filter(self._is_holder, islice(walk.visit(roots), _NEARBY)))
        del walk
        yield self._large
        yield heap.collected()
        yield heap.frozen()

    def _read(self, frame: FrameType) -> list[object]:
        held, named = read_frame(frame)
        for counter in (self.in_frames, self._found):
            counter.update(filter(self.ids.__contains__, held))
        return [frame.f_globals, *named]

    def _is_holder(self, obj: Any) -> bool:
        """Whether to look into it now. Large containers are put off."""
        cls = type(obj)
        if (cls is list or cls is dict or cls is tuple) and len(obj) > _NEARBY + 4 * len(self.ids):
            self._large.append(obj)
            return False
        return id(obj) not in self.ids


def read_frame(frame: FrameType) -> tuple[list[int], list[object]]:
    """An id for each reference that the frame owns, and the objects that its code can name."""
    code = frame.f_code
    slots = set(code.co_varnames).difference(code.co_cellvars)
    if is_function(frame):
        found = variables(frame)
    else:  # Only the variables of a running comprehension have slots here.
        space = frame.f_locals
        found = {} if space is frame.f_locals else {name: space[name] for name in slots & {*space}}
    held = [id(found[name]) for name in slots & found.keys()]
    if sys.version_info >= (3, 14) and code.co_argcount + code.co_kwonlyargcount:
        # An argument, and any copy of it, may borrow the reference of its caller's variable.
        lent = set(map(id, variables(frame.f_back).values())) if frame.f_back else set()
        held = [key for key in held if key not in lent]
    return held, [*found.values(), *map(frame.f_globals.get, code.co_names)]


def are_private(arrays: list[mx.array], roots: Container[int]) -> bool:
    """Whether only the calling code's variables hold the arrays, directly or in a plain container.

    Then no holder among `roots`, by id, can reach them, and none need be walked.
    """
    frame = next((f for f in stack(sys._getframe(1)) if package_of(f) != "pyarray"), None)
    # A generator is a holder of its own variables.
    if not frame or frame.f_code.co_flags & _RESUMABLE or not is_globals(frame.f_globals):
        return False
    ids, (held, named) = set(map(id, arrays)), read_frame(frame)
    boxes = [o for o in named if (type(o) is list or type(o) is dict) and len(o) < _NEARBY]
    boxes = list({id(box): box for box in boxes if any(among(ids, [box]))}.values())
    del named
    ids.update(map(id, boxes))
    known = Counter(chain(held, among(ids, [frame.f_globals, *boxes])))
    # Each list and the call add one.
    counts = chain(
        *(zip(map(id, o), map(sys.getrefcount, o), strict=True) for o in (arrays, boxes))
    )
    return all(key not in roots and count == known[key] + 2 for key, count in counts)
