"""The one place that replaces an array's buffer, and the rules that make it safe.

A NumPy view holds a raw pointer into the buffer, and so may another thread in the middle of a
call. Neither can always be seen, but each holds a reference to the array. So an array is
replaced only if every reference to it is found in an ordinary object or in this thread's frames.
"""

import gc
import sys
from collections import _count_elements  # type: ignore[attr-defined]
from collections.abc import Iterable, Sequence
from itertools import chain, compress, count, repeat
from operator import eq, not_, sub
from types import FrameType

import mlx.core as mx

from pyarray._arrays.placeholder import WHOLE, check_support, in_transform
from pyarray._cpython.frames import other_threads, stack, uninterrupted, variables
from pyarray._holders.walk import is_globals, running_flag

from .references import Search, among

TRANSFORM = "a transform such as grad, compile or vmap is running; do this outside it"
RANDOM_STATE = "it is MLX's random state, which every later random call needs"
VIEW = "a NumPy view or memoryview points into it; delete the view, or copy with np.array()"
UNSEEN = (
    "another thread, a NumPy view, C code or an unfinished expression refers to it; "
    "try again once that has let go"
)


def overwrite(
    arrays: list[mx.array], values: Sequence[mx.array], classes: Sequence[type] | None
) -> dict[int, str]:
    """Give each array its value and class, and return the reasons for those refused, by index.

    With no classes, only say what would be refused.
    """
    if in_transform():
        return dict.fromkeys(range(len(arrays)), TRANSFORM)
    check_support()
    ids = list(map(id, arrays))
    key = id(mx.random.state[0])  # type: ignore[index]
    search = Search(arrays, ids, key)
    known, settled = search.in_frames, _settled(search.holders)
    known[key] = -sys.maxsize

    # These lazy steps all run inside one call to C, so that no other thread and no
    # KeyboardInterrupt comes between counting the references and acting on the count.
    safe: list[bool] = []
    unknown = map(sub, map(sys.getrefcount, arrays), map(known.get, ids, repeat(0)))
    steps: list[Iterable[object]] = [
        map(_count_elements, [known], [among(search.ids, settled)]),
        # `arrays` and the call each add one.
        map(safe.extend, [map(eq, unknown, repeat(2))]),
    ]
    if classes:
        value, cls = compress(values, safe), compress(classes, safe)
        steps += [
            map(mx.array.__setitem__, compress(arrays, safe), repeat(WHOLE), value),
            map(object.__setattr__, compress(arrays, safe), repeat("__class__"), cls),
        ]
    with mx.stream(mx.cpu):
        uninterrupted(*steps)

    reasons = {key: RANDOM_STATE} | dict.fromkeys(search.viewed, VIEW)
    return {i: reasons.get(ids[i], UNSEEN) for i in compress(count(), map(not_, safe))}


def _settled(holders: list[object]) -> Iterable[object]:
    """Lazily, the holders less those whose references another thread may be borrowing.

    A call such as `np.array(*args)` borrows a tuple's, and a generator that has resumed its own.
    `holders` must outlive the count: one that died after being counted would hide a reference.
    """
    if not (tops := other_threads()):
        return holders
    tuples = [holder for holder in holders if type(holder) is tuple]
    counts = list(map(sys.getrefcount, tuples))
    theirs = _near_frames(chain.from_iterable(map(stack, tops.values()))) if tuples else set()
    counts = [0 if id(t) in theirs else n for t, n in zip(tuples, counts, strict=True)]
    resumable = [holder for holder in holders if running_flag(holder)]
    running = map(getattr, resumable, list(map(running_flag, resumable)))
    return chain(
        [holder for holder in holders if type(holder) is not tuple and not running_flag(holder)],
        # A call that starts after this point raises the tuple's count.
        map(tuples.__getitem__, compress(count(), map(eq, map(sys.getrefcount, tuples), counts))),
        compress(resumable, map(not_, running)),
    )


def _near_frames(frames: Iterable[FrameType]) -> set[int]:
    """The ids of the frames' variables and of their attributes."""
    found = [value for frame in frames for value in variables(frame).values()]
    objects = [obj for obj in found if not issubclass(type(obj), list | tuple | dict | set)]
    members = gc.get_referents(*objects)
    namespaces = [obj for obj in members if type(obj) is dict and not is_globals(obj)]
    return set(map(id, chain(found, members, gc.get_referents(*namespaces))))
