"""When a sample is worth its cost.

Sampling and line tracing each spend from an allowance that refills with time, so a short script
is watched closely and a long one now and then.
"""

import time

import mlx.core as mx

from pyarray._arrays.array import Array
from pyarray._cpython import compat

from .history import LEAST_BYTES

TICK = 0.01
_SAMPLING = 0.05, 0.25
_SUDDEN_BYTES = 64 << 20


class Allowance:
    """Seconds to spend: a share of the time that passes, saved up to `reserve`."""

    def __init__(self, share: float, reserve: float) -> None:
        self.share, self.reserve = share, reserve
        self._left, self._at = reserve, time.perf_counter()

    def left(self, spend: float = 0.0) -> float:
        now = time.perf_counter()
        self._left = min(self.reserve, self._left + (now - self._at) * self.share) - spend
        self._at = now
        return self._left


class Clock:
    """The program's own time: less what watching took, and less a freeze early in the run."""

    def __init__(self) -> None:
        self._start, self._latest = time.perf_counter(), 0.0
        self._beat = self._start, time.process_time()
        self._freeze = 0.0, 0.0

    @property
    def is_young(self) -> bool:
        return self._latest <= 0.5

    def skip(self, seconds: float) -> None:
        self._start += seconds

    def beat(self) -> None:
        """Call this often from a thread. A gap in which nothing else ran either is a freeze.

        A throttled container has them, and one can outlast a short script's whole loop.
        """
        (then, before), (now, cpu) = self._beat, (time.perf_counter(), time.process_time())
        self._beat = now, cpu
        if self.is_young and (idle := now - then - (cpu - before)) > TICK:
            self.skip(idle)
            self._freeze = now, idle

    def cost(self, spent: float) -> float:
        """The seconds that were just spent, less a freeze among them."""
        if spent <= TICK:
            return spent
        self.beat()
        noticed, idle = self._freeze
        return max(0.0, spent - idle) if noticed > time.perf_counter() - spent else spent

    def read(self) -> float:
        if time.perf_counter() - self._beat[0] > TICK:
            self.beat()
        now = time.perf_counter()
        self._start = min(self._start, now - self._latest)  # Threads can count one pause twice.
        self._latest = now - self._start
        return round(self._latest, 6)


def _count() -> int:
    """About how many arrays there are, plus a constant: each refers to its class."""
    return compat.references_to(mx.array) + compat.references_to(Array)


class Pacer:
    """Follows counters that cost next to nothing to read."""

    def __init__(self) -> None:
        self.worked = self.released = False
        self._allowance = Allowance(*_SAMPLING)
        self._base = self._high = self._sampled = self._active = mx.get_active_memory()
        self._pool = self._high_pool = self._active + mx.get_cache_memory()
        self._fewest = self._most = _count()
        self._births = self._next_births = self._traces = self._sampled_traces = 0
        self._last = self._began = self._cost = 0.0

    def notice(self, births: int, traces: int) -> None:
        active = mx.get_active_memory()
        pool = active + mx.get_cache_memory()
        made = active > self._active or births > self._births
        self.worked |= made or pool > self._pool
        self.released = active < self._active or (self.released and not made)
        self._active, self._pool, self._births, self._traces = active, pool, births, traces

    def imported(self) -> None:
        """A module's annotations refer to the classes too, and are no new arrays."""
        more = max(0, _count() - self._most)
        self._fewest, self._most = self._fewest + more, self._most + more

    def is_due(self, now: float, marked: bool) -> bool:
        left, reserve, waited = self._allowance.left(), self._allowance.reserve, now - self._last
        grown = max(self._pool - self._high_pool, self._active - self._high)
        if grown > max(_SUDDEN_BYTES, self._high_pool / 2):
            return True  # It may be killed before any allowance is back.
        # Gaps widen with time, so that a long run's recording grows only slowly.
        if waited < now / 2000 - TICK:
            return False
        # A new high is what a leak looks like, and comes ever more rarely: it may run up a debt.
        rested = waited > (now - (self._began or now)) / 8
        # Each against its own high: set-up often leaves the pool far above active memory.
        risen = any(
            value - high > max(LEAST_BYTES, self._high / 100 if rested else (high - self._base) / 8)
            for value, high in ((self._active, self._high), (self._pool, self._high_pool))
        )
        some_arrays = 32 if rested else 32 + (self._most - self._fewest) / 3
        retraced = self._traces > 1.3 * self._sampled_traces
        if risen or retraced or _count() > self._most + some_arrays:
            return left > -reserve
        if self._sampled - self._active > LEAST_BYTES + self._sampled * (0.01 if rested else 0.3):
            return left > 0 or (rested and left > -reserve / 2)
        if self._births >= self._next_births and rested and self.worked:
            # Once half is spent, wait long enough that some samples are left for later.
            overdue = waited > max((now - self._began) / 2, self._cost)
            return left > (-reserve / 2 if overdue else reserve / 2)
        moved = max(grown, self._active - self._sampled) > LEAST_BYTES
        routine = marked or moved or waited > max(TICK, now / 200)
        return routine and self.worked and left > reserve / 2

    def sampled(self, now: float, cost: float, births: int) -> None:
        self._allowance.left(cost)
        self._cost, self._sampled_traces = cost, self._traces
        self.worked, self._last, self._sampled = False, now, self._active
        self._births, self._next_births = births, int(births * 1.4) + 2
        self._began = self._began or (now if births else 0.0)
        self._high = max(self._high, self._active)
        self._high_pool = max(self._high_pool, self._pool)
        self._most = max(self._most, _count())
