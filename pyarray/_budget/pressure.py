"""Giving memory back when a budget is short of it: weights, garbage, the cache, `on_pressure`."""

from collections.abc import Callable, Collection

import mlx.core as mx

from pyarray._cpython import collector
from pyarray._holders import in_flight
from pyarray._inspection.census import current_totals
from pyarray._probe import probe
from pyarray._records.budgets import Limit

from . import offloading

Evict = Callable[[int], object]

# Over a soft budget, a plan or a collection is worth its time only for this share of the peak.
WORTH_A_PLAN = 0.1


class Pressure:
    def __init__(self, limit: Limit, on_pressure: Evict | None) -> None:
        self.evaluators = set[int]()
        """The threads that have used MLX under the budget."""
        self._budget, self._is_soft, self._on_pressure = limit.bytes, limit.soft, on_pressure
        # The level at which a soft budget last failed to make room, or 0. A program goes on from
        # there, and must not pay for a collection and a wait at each of its evaluations.
        self._stuck_at = 0

    def allowed(self) -> int:
        """Return the memory that evaluations may reach.

        That is the budget, unless a soft budget is already exceeded by what the program holds. Then
        it is a little more than what is held.
        """
        held = min(self._stuck_at, mx.get_active_memory())
        return _a_little_over(held) if held > self._budget else self._budget

    def make_room_for(self, rise: int) -> int:
        """Try to make room for `rise` more bytes, and return the memory in use."""
        if rise > self._budget:  # No eviction could be enough.
            return self._lower_to(self._budget, self._budget, None)
        return self._lower_to(self._budget - rise, self._budget - rise, self._on_pressure)

    def relieve(self, limit: int) -> int:
        """If memory is over `limit`, try to bring it within the budget.

        Return the memory in use.
        """
        level = self._lower_to(limit, self._budget, self._on_pressure)
        if level <= self._budget < self._stuck_at:
            self._stuck_at = 0
        return level

    def _lower_to(self, limit: int, target: int, evict: Evict | None) -> int:
        tolerated = max(limit, _a_little_over(self._stuck_at))
        level = make_room(limit if evict else tolerated, self.evaluators, tolerated)
        if level > limit and evict:
            evict(level - target)
            level = make_room(limit, self.evaluators, tolerated)
        if self._is_soft and level > tolerated:
            self._stuck_at = level
        return level


def _a_little_over(level: int) -> int:
    return int(level / (1 - WORTH_A_PLAN))


def make_room(limit: int, evaluators: Collection[int] | None = None, tolerated: int = 0) -> int:
    """Give back what nothing uses until MLX is within `limit`, and return the memory in use.

    While one of the other `evaluators` is at work, that is only what arrays hold. Garbage and the
    cache are left alone up to `tolerated`, if that is higher.
    """
    level, tolerated = mx.get_active_memory(), max(limit, tolerated)
    has_room = level <= limit
    if not has_room and (level := _level(evaluators)) > limit and offloading.is_active():
        offloading.evict_to(mx.get_active_memory() - (level - limit))
        level = _level(evaluators)
    if level > tolerated:
        collector.collect()
        level = _level(evaluators)
    # On the CPU, clearing the cache waits for the streams. With room, that is not worth it.
    may_wait = not has_room or not probe.in_flight()
    if may_wait and mx.get_active_memory() + mx.get_cache_memory() > tolerated:
        mx.clear_cache()
    return level


def _level(evaluators: Collection[int] | None) -> int:
    return (
        mx.get_active_memory() if in_flight.wait(evaluators) else current_totals().reachable_bytes
    )
