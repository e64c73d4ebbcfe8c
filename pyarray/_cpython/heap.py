"""Finding objects through the garbage collector.

A list of the collector's objects can include a tuple that another thread is still building, and
a reference to that makes the thread fail. So such a list is made, filtered and dropped by lazy
iterators inside a single call, which no other thread can interrupt.
"""

import gc
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from itertools import chain, compress, repeat, starmap, takewhile
from operator import and_, gt, is_, is_not, not_, or_, truth
from typing import Any

import mlx.core as mx

from pyarray._base.blocks import Block
from pyarray._holders.walk import Walk, referents

from .frames import other_threads, package_of, stack, uninterrupted, variables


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


def instances(*classes: type) -> list[Any]:
    """Every instance of these heap classes and their subclasses in the process."""
    types = list(classes)
    for base in types:
        types += type.__subclasses__(base)
    found = of_type(chain.from_iterable(starmap(gc.get_referrers, [types])), *types)
    if hidden := of_type(frozen(), *types):
        return list({id(array): array for array in hidden + found}.values())
    return found


def _until(mark: object, pool: list[Any]) -> Iterator[bool]:
    return takewhile(truth, map(is_not, pool, repeat(mark)))


def born_after(mark: object, *types: type) -> list[Any]:
    """The youngest generation's objects of these types, back to `mark`."""
    wanted = set(map(id, types)).__contains__
    newest_first = chain.from_iterable(map(reversed, map(gc.get_objects, [0])))
    return _select(
        newest_first, lambda p: map(and_, _until(mark, p), map(wanted, map(id, map(type, p))))
    )


def born_before(mark: object, generations: Iterable[int], skip: Container[int]) -> list[Any]:
    """The objects older than the young `mark`, less tuples and those whose id is in `skip`."""

    def test(pool: list[Any]) -> Iterable[bool]:
        tuples = map(is_, map(type, pool), repeat(tuple))
        unwanted = map(or_, tuples, map(skip.__contains__, map(id, pool)))
        return map(gt, _until(mark, pool), unwanted)

    return _select(chain.from_iterable(map(gc.get_objects, sorted(generations)[::-1])), test)


class paused(Block):
    """No collection runs in here, so looking frees nothing and the generations keep their order.

    Not a generator: a walk would reach its frame, which ends up referring to the walk's caller.
    """

    def __enter__(self) -> None:
        self._is_open = gc.isenabled()
        gc.disable()

    def _close(self) -> None:
        if self._is_open:
            gc.enable()
