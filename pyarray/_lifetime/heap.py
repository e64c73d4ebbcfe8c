"""Finding objects through the garbage collector.

A list of the collector's objects can include a tuple that another thread is still building, and
a reference to that makes the thread fail. So such a list is made, filtered and dropped by lazy
iterators inside a single call, which no other thread can interrupt.
"""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, compress, starmap
from operator import not_
from typing import Any

import mlx.core as mx

from .frames import other_threads, package_of, stack, uninterrupted, variables
from .holders import Walk, referents


def collected(generation: int | None = None) -> Iterator[Any]:
    """The collector's objects. Generation 0 is in order of birth."""
    return chain.from_iterable(map(gc.get_objects, [generation]))


def _select(objects: Iterable[Any], test: Callable[[list[Any]], Iterable[object]]) -> list[Any]:
    pool: list[Any] = []
    chosen: list[Any] = []
    uninterrupted(
        map(pool.extend, [objects]),
        map(chosen.extend, [compress(pool, test(pool))]),
        map(list.clear, [pool]),
    )
    return chosen


def of_type(objects: Iterable[Any], *types: type) -> list[Any]:
    wanted = set(map(id, types)).__contains__
    return _select(objects, lambda pool: map(wanted, map(id, map(type, pool))))


def referring_to(ids: set[int], objects: Iterable[Any]) -> list[Any]:
    def test(pool: list[Any]) -> Iterable[bool]:
        return map(not_, map(ids.isdisjoint, map(partial(map, id), map(gc.get_referents, pool))))

    return _select(objects, test)


def frozen() -> Iterator[Any]:
    """After `gc.freeze()`, which hides objects from the collector: all that can be reached."""
    # Python 3.12 starts with some objects frozen. MLX's namespace is older than any array.
    if gc.get_freeze_count() and id(vars(mx)) not in map(id, gc.get_referrers(mx.array)):
        frames = chain(stack(sys._getframe(1)), *map(stack, other_threads().values()))
        theirs = (frame for frame in frames if package_of(frame) != "pyarray")
        roots = [value for frame in theirs for value in variables(frame).values()]
        yield from Walk(referents).visit([sys.modules, *roots])


def arrays_of_class(cls: type = mx.array) -> list[Any]:
    """Every instance of `cls` and its subclasses in the process."""
    types = [cls]
    for base in types:
        types += type.__subclasses__(base)
    found = of_type(chain.from_iterable(starmap(gc.get_referrers, [types])), *types)
    if hidden := of_type(frozen(), *types):
        return list({id(array): array for array in hidden + found}.values())
    return found
