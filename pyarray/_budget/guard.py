"""A budget that holds: a thread polls MLX's counters, and the guarded code is stopped."""

import sys
import threading
import time
from contextlib import suppress
from types import FrameType
from typing import Any, Self

import mlx.core as mx

from pyarray._base.errors import BadValueError, PyArrayError
from pyarray._base.logger import fields, get_logger
from pyarray._base.text import parse_bytes
from pyarray._config import limits, settings
from pyarray._cpython import collector, nudges
from pyarray._cpython.frames import stack
from pyarray._cpython.locking import lock
from pyarray._holders import threads
from pyarray._inspection import wording
from pyarray._inspection.snapshot import Snapshot, take
from pyarray._inspection.wording import size
from pyarray._native.probe import other_threads

from .buffer_count import BufferWatch

_POLL = 0.002
_TURN = 0.1
_HOLDERS = 5
# An error raised inside these would be lost, and logging from inside a logger can deadlock.
_DELICATE = ("pyarray._inspection", "structlog", "logging", __name__)

_armed: list["Guard"] = []


class MemoryBudgetError(PyArrayError, MemoryError):
    """MLX's memory is over the budget. `snapshot` says who held it."""

    __module__ = "pyarray"
    snapshot: Snapshot
    budget_bytes: int


def _undisturbed_snapshot() -> Snapshot:
    """On a large heap it takes a second, in which other threads could allocate many budgets."""
    before = sys.getswitchinterval()
    if before > _TURN / 2:  # Another thread is here too, and it will set the interval back.
        return take()
    try:
        sys.setswitchinterval(_TURN)
        return take()
    finally:
        sys.setswitchinterval(before + 5e-7)  # Python rounds it down to microseconds.


def over_budget(problem: str, budget: int, advice: str) -> MemoryBudgetError:
    """Log the largest holders, and make the error that names them."""
    snapshot = _undisturbed_snapshot()
    holders, totals = snapshot.holders[:_HOLDERS], snapshot.totals
    with suppress(Exception):
        logger = get_logger()
        for holder in holders:
            logger.error("pyarray.holder", **fields(dict(holder)))
        logger.error("pyarray.budget", **fields({"budget_bytes": budget} | dict(totals)))
    lines = [problem, *wording.holders(holders), wording.totals(totals), advice]
    error = MemoryBudgetError("\n".join(lines))
    error.snapshot, error.budget_bytes = snapshot, budget
    return error


def in_force() -> int:
    """The smallest armed budget, or else the configured one."""
    return min((guard.bytes for guard in _armed), default=0) or settings.current().budget_bytes


def make_room(limit: int) -> int:
    """Give back what nothing uses until MLX is within `limit`, and return active memory."""
    if mx.get_active_memory() + mx.get_cache_memory() > limit:
        mx.synchronize()
        mx.clear_cache()
        if mx.get_active_memory() > limit:
            collector.collect()
            mx.clear_cache()
    return mx.get_active_memory()


def _is_delicate(top: FrameType | None) -> bool:
    return any(str(frame.f_globals.get("__name__")).startswith(_DELICATE) for frame in stack(top))


class Guard:
    """What `budget()` returns."""

    def __init__(self, limit: int) -> None:
        self.bytes, self.errors, self._arrivals = limit, 0, 0

    def __enter__(self) -> Self:
        if self in _armed:
            raise BadValueError("This budget is already armed. Call budget() again for another.")
        self._owner, self._older = threading.current_thread(), set(threading.enumerate())
        self._tolerated, self._busy = self.bytes, threading.Lock()
        self._buffers = BufferWatch()
        get_logger()  # Its imports are better done before memory is short.
        self._enforce()
        _armed.append(self)
        limits.cap(self, self.bytes)
        if nudges.on_main_thread():
            nudges.listen(self._nudged)
        threads.start_observer(self._poll)
        return self

    def __exit__(self, kind: object, *exc_info: object) -> None:
        try:
            with self._busy:  # From here on, nothing is raised into this thread.
                _armed.remove(self)
        finally:
            _armed[:] = [guard for guard in _armed if guard is not self]
            nudges.stop(self._nudged)
            limits.cap(self, None)
        if kind is None:
            self._enforce()

    def _is_over(self) -> bool:
        active = mx.get_active_memory()
        if active <= self.bytes:
            self._tolerated = self.bytes
        return active + mx.get_cache_memory() > self._tolerated

    def _tolerate(self) -> None:
        """Clean-up code must be able to run. Only growth from here on raises again."""
        self._tolerated = max(mx.get_active_memory(), self.bytes) + self.bytes // 20

    def _check(self) -> MemoryBudgetError | None:
        arrivals = self._arrivals
        if self._buffers.poll():
            self._buffers.count()
        if not self._is_over() or (active := make_room(self._tolerated)) <= self._tolerated:
            return None
        self._tolerate()
        error = over_budget(
            f"MLX holds {size(active)}, over the budget of {size(self.bytes)}. Nothing was freed.",
            self.bytes,
            "Hold less, split the work with pa.map_batches, or raise the budget. "
            "`pyarray run` explains growth.",
        )
        # Other threads ran meanwhile. If an earlier error reached one, it covers this growth.
        if self._arrivals != arrivals:
            return None
        self._tolerate()
        self.errors += 1
        return error

    def _poll(self) -> None:
        while self in _armed:
            time.sleep(_POLL)
            if not self._is_over() and not self._buffers.poll():
                continue
            if self._owner is threading.main_thread() and nudges.is_heard():
                nudges.nudge(wake=True)
                continue
            with self._busy:
                top = other_threads().get(self._owner.ident or 0)
                if self in _armed and not _is_delicate(top) and (error := self._check()):
                    self._stop_threads(error, self._owner)
                del top

    def _nudged(self, frame: FrameType | None) -> None:
        due = self._is_over() or self._buffers.due
        held = lock._is_owned()  # type: ignore[attr-defined]
        if due and not held and not _is_delicate(frame):
            self._enforce()

    def _enforce(self) -> None:
        if error := self._check():
            try:
                if self in _armed:
                    self._stop_threads(error)
                raise error
            finally:
                del error  # A cycle through this frame would keep every caller's arrays.

    def _stop_threads(self, error: MemoryBudgetError, *also: threading.Thread) -> None:
        """Raise in the threads that the block started and that may be the ones that grow."""
        started = [thread for thread in threading.enumerate() if thread not in self._older]
        names = threads.using_mlx(thread.ident or 0 for thread in started) if started else {}

        contents = error.args, vars(error)

        def arrive(copy: MemoryBudgetError, *_: Any) -> None:
            self._tolerate()
            self._arrivals += 1
            copy.args, copy.__dict__ = contents

        # Another thread can only be sent a class.
        members = {"__init__": arrive, "__module__": "pyarray"}
        ready = type("MemoryBudgetError", (MemoryBudgetError,), members)
        for thread in [*also, *(thread for thread in started if thread.name in names)]:
            nudges.raise_in(thread, ready)


def budget(size: int | str | None = None) -> Guard:
    """A `with` block that raises `MemoryBudgetError` when MLX's memory stays over `size`.

    With no size, it uses the configured budget.
    """
    limit = settings.current().budget_bytes if size is None else parse_bytes(size)
    if not limit:
        raise BadValueError("A budget must be above 0 bytes. Give a size such as '8 GiB'.")
    return Guard(limit)
