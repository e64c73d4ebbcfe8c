"""The collector's own test for garbage, without collecting."""

import gc
import sys
from collections import Counter
from collections.abc import Container, Iterable
from typing import Any

from pyarray._holders.walk import Walk, referents

from . import heap


def split(
    generations: Iterable[int], reached: Container[int], ours: list[Any]
) -> tuple[list[Any], list[Any]]:
    """Among the objects not reached: those held from outside them, and those that are garbage.

    `ours` is the caller's one list of arrays. Whatever is younger is the caller's own business.
    """
    # Tuples come back only through their holders: one with none may be under construction.
    pool = list(
        Walk(lambda obj: _tuples(obj, reached)).visit(heap.born_before(ours, generations, reached))
    )
    inside = Counter(map(id, ours))
    inside.update(map(id, gc.get_referents(*pool)))
    # `pool` and the call each add a reference.
    counts = zip(range(len(pool)), map(sys.getrefcount, pool), strict=True)
    held = [pool[i] for i, count in list(counts) if count - 2 > inside[id(pool[i])]]
    members = set(map(id, pool))
    walk = Walk(lambda obj: [child for child in referents(obj) if id(child) in members])
    alive = set(map(id, walk.visit(held)))
    return held, [obj for obj in pool if id(obj) not in alive]


def _tuples(obj: object, reached: Container[int]) -> list[Any]:
    return [c for c in gc.get_referents(obj) if type(c) is tuple and id(c) not in reached]


def cycles_above(targets: Iterable[object], garbage: list[Any]) -> list[list[Any]]:
    """For the targets that are garbage, the cycles that hold them."""
    holder = {id(child): obj for obj in garbage for child in gc.get_referents(obj)}
    members, seen, cycles = set(map(id, garbage)), set[int](), []
    for obj in targets:
        trail: list[Any] = []
        while id(obj) in members and id(obj) not in seen:
            seen.add(id(obj))
            trail.append(obj)
            obj = holder.get(id(obj))
        if id(obj) in (ids := list(map(id, trail))):
            cycles.append(trail[ids.index(id(obj)) :])
    return cycles
