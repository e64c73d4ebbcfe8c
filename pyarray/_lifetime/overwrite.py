"""The one place that replaces an array's buffer, and the rules that make it safe.

A NumPy view holds a raw pointer into the buffer, and so may another thread in the middle of a
call. Neither can always be seen, but each holds a reference to the array. So an array is
replaced only if every reference to it is found in an ordinary object or in this thread's frames.
"""

import gc
import sys
from collections import Counter, _count_elements  # type: ignore[attr-defined]
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress, count, islice, repeat
from operator import eq
from types import FrameType
from typing import Any

import mlx.core as mx

from . import heap
from .frames import is_function, other_threads, stack, uninterrupted, variables
from .holders import Walk, held_by, is_globals, is_running
from .placeholder import WHOLE, check_support, in_transform

TRANSFORM = "a transform such as grad, compile or vmap is running; do this outside it"
RANDOM_STATE = "it is MLX's random state, which every later random call needs"
VIEW = "a NumPy view or memoryview points into it; delete the view, or copy with np.array()"
UNSEEN = (
    "another thread, a NumPy view, C code or an unfinished expression refers to it; "
    "try again once that has let go"
)

_BUFFER = type(gc.get_referents(memoryview(b""))[0])
# A bound method can be running in another thread with no reference but its own.
_UNSAFE_HOLDERS = {id(_BUFFER), id(type(mx.array.tolist.__get__(0)))}
_NEARBY = 2000


def overwrite(
    arrays: list[mx.array], values: Iterable[mx.array], classes: Sequence[type] | None
) -> dict[int, str]:
    """Give each array its value and class, and return the reasons for those refused, by index.

    With no classes, only say what would be refused.
    """
    if in_transform():
        return dict.fromkeys(range(len(arrays)), TRANSFORM)
    check_support()
    ids = list(map(id, arrays))
    key = id(mx.random.state[0])  # type: ignore[index]
    known, holders, viewed = _find_references(arrays, set(ids) - {key}, sys._getframe(1))
    replacements = list(values) if classes else []
    settled = _settled(holders)

    # These lazy steps all run inside one call to C, so that no other thread and no
    # KeyboardInterrupt comes between counting the references and acting on the count.
    safe: list[int] = []
    accounted = map(eq, map(sys.getrefcount, arrays), map(known.get, ids))
    steps: list[Iterable[object]] = [
        map(_count_elements, [known], [_references(set(ids), settled)]),
        map(safe.extend, [compress(count(), accounted)]),
    ]
    if classes:
        array, value, cls = arrays.__getitem__, replacements.__getitem__, classes.__getitem__
        steps += [
            map(mx.array.__setitem__, map(array, safe), repeat(WHOLE), map(value, safe)),
            map(object.__setattr__, map(array, safe), repeat("__class__"), map(cls, safe)),
        ]
    with mx.stream(mx.cpu):
        uninterrupted(*steps)

    reasons = {key: RANDOM_STATE} | dict.fromkeys(viewed, VIEW)
    return {i: reasons.get(ids[i], UNSEEN) for i in set(range(len(ids))).difference(safe)}


def _settled(holders: list[object]) -> Iterable[object]:
    """Lazily, the holders less any tuple that another thread may be passing to a function.

    A call such as `np.array(*args)` borrows the tuple's references and adds none of its own.
    """
    tuples = [holder for holder in holders if type(holder) is tuple]
    if not tuples or not (tops := other_threads()):
        return holders
    holders[:] = [holder for holder in holders if type(holder) is not tuple]
    counts = list(map(sys.getrefcount, tuples))
    theirs = _near_frames(chain.from_iterable(map(stack, tops.values())))
    counts = [0 if id(t) in theirs else n for t, n in zip(tuples, counts, strict=True)]
    # A call that starts after this point raises the tuple's count.
    unchanged = compress(count(), map(eq, map(sys.getrefcount, tuples), counts))
    return chain(holders, map(tuples.__getitem__, unchanged))


def _near_frames(frames: Iterable[FrameType]) -> set[int]:
    """The ids of the frames' variables and of their attributes."""
    found = [value for frame in frames for value in variables(frame).values()]
    objects = [obj for obj in found if not issubclass(type(obj), list | tuple | dict | set)]
    members = gc.get_referents(*objects)
    namespaces = [obj for obj in members if type(obj) is dict and not is_globals(obj)]
    return set(map(id, chain(found, members, gc.get_referents(*namespaces))))


def _references(ids: set[int], holders: Iterable[object]) -> Iterator[int]:
    return filter(ids.__contains__, map(id, chain.from_iterable(map(gc.get_referents, holders))))


def _find_references(
    arrays: list[mx.array], ids: set[int], caller: FrameType
) -> tuple[Counter[int], list[object], set[int]]:
    """Count the references from frames, and list the holders and the arrays that have a view."""
    in_frames = Counter(ids)  # One each for the call that reads the count.
    in_holders = Counter(ids)  # One each for `arrays`.
    holders: dict[int, object] = {id(arrays): arrays}
    viewed: set[int] = set()
    missing = ids
    for objects in _places(caller, ids, in_frames):
        for holder in heap.referring_to(missing, objects):
            if type(holder) is _BUFFER:
                viewed.update(_references(ids, [holder]))
            # A running generator's variables are counted with the frames, or are another thread's.
            unsafe = id(type(holder)) in _UNSAFE_HOLDERS or is_running(holder)
            if not unsafe and id(holder) not in holders:
                holders[id(holder)] = holder
                in_holders.update(_references(ids, [holder]))
        counts = zip(map(id, arrays), map(sys.getrefcount, arrays), strict=True)
        missing = {i for i, n in counts if i in missing and n > in_frames[i] + in_holders[i]}
        missing -= viewed
        if not missing:
            break
    return in_frames, list(holders.values()), viewed


def _places(caller: FrameType, ids: set[int], in_frames: Counter[int]) -> Iterator[Iterable[Any]]:
    """Where references may be, cheapest first. Adds those in frames to `in_frames` as it goes."""
    roots: dict[int, object] = {}
    large: list[object] = []

    def is_small(obj: Any) -> bool:
        cls = type(obj)
        if (cls is list or cls is dict or cls is tuple) and len(obj) > _NEARBY + 4 * len(ids):
            large.append(obj)
            return False
        return True

    frames = stack(caller)
    while batch := list(islice(frames, 8)):
        found = {}
        for frame in batch:
            found.update(_read_frame(frame, ids, in_frames))
        roots.update(found)
        yield filter(is_small, found.values())
    yield heap.collected(0)
    yield _nearby(roots.values(), is_small, ids)
    yield large
    yield heap.collected()
    yield heap.frozen()


def _read_frame(frame: FrameType, ids: set[int], in_frames: Counter[int]) -> dict[int, object]:
    """Count the frame's own references, and return the objects that its code can name."""
    code, found = frame.f_code, variables(frame)
    slots = set(code.co_varnames).difference(code.co_cellvars)
    if not is_function(frame):
        # Only the variables of a running comprehension have slots here.
        space = frame.f_locals
        found = {} if space is frame.f_locals else {name: space[name] for name in slots & {*space}}
    held = [id(found[name]) for name in slots & found.keys() if id(found[name]) in ids]
    if sys.version_info >= (3, 14) and held and code.co_argcount + code.co_kwonlyargcount:
        # An argument, and any copy of it, may borrow the reference of its caller's variable.
        lent = set(map(id, variables(frame.f_back).values())) if frame.f_back else set()
        held = [key for key in held if key not in lent]
    in_frames.update(held)
    nearby = (frame.f_globals, *found.values(), *map(frame.f_globals.get, code.co_names))
    return {id(obj): obj for obj in nearby if id(obj) not in ids}


def _nearby(roots: Iterable[object], is_small: Any, ids: set[int]) -> list[object]:
    walk = Walk(lambda obj: held_by(obj) if is_small(obj) else ())
    return [
        obj for obj in islice(walk.visit(roots), _NEARBY) if id(obj) not in ids and is_small(obj)
    ]
