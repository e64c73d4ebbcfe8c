"""Finding garbage as the collector would, without collecting it."""

import gc
import sys
from collections import Counter
from collections.abc import Container, Iterable
from itertools import chain
from typing import Any

from pyarray._probe import probe


def young_objects() -> list[Any]:
    """Return the collector's youngest objects.

    Call this first, with the collector paused, so that the caller's own objects are not among them.
    """
    return probe.all_but_tuples(0)


def split(
    young: list[Any], reached: Container[int], ours: list[Any], *, old_too: bool
) -> tuple[list[Any], list[Any]]:
    """Split the objects that were not reached into those held from outside, and garbage.

    `ours` has the caller's lists that refer to any of them, which do not count as holders.
    """
    ours = [young, *ours]
    pool = _unreached(young, (1, 2) if old_too else (1,), reached)
    inside = Counter(map(id, gc.get_referents(*pool, *ours)))
    # `pool` and the call each add a reference.
    counts = list(map(sys.getrefcount, pool))
    held = [obj for obj, count in zip(pool, counts, strict=True) if count - 2 > inside[id(obj)]]
    dead = {id(obj): obj for obj in pool}
    alive = [dead.pop(id(obj)) for obj in held]
    for obj in alive:
        for child in gc.get_referents(obj):
            if id(child) in dead:
                alive.append(dead.pop(id(child)))
    return held, list(dead.values())


def _unreached(young: list[Any], generations: Iterable[int], reached: Container[int]) -> list[Any]:
    listed = chain(young, *map(probe.all_but_tuples, generations))
    found = {id(obj): obj for obj in listed if id(obj) not in reached}
    pool = list(found.values())
    # Tuples come only through their holders: one with none may be under construction.
    for obj in pool:
        for child in gc.get_referents(obj):
            if type(child) is tuple and id(child) not in reached and id(child) not in found:
                found[id(child)] = child
                pool.append(child)
    return pool


def cycles_above(targets: Iterable[object], garbage: list[Any]) -> list[list[Any]]:
    """Return the reference cycles that hold those of the targets that are garbage."""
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
