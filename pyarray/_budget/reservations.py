"""Reserving memory for evaluations on several threads, which may not fit a budget together.

Reservations begin in the order that they were asked for. A signal's handler can run between any two
lines here, and can wait for another thread. So no lock guards the queue: a thread first claims its
memory and then looks for the claims of others, and of two that do so at once, one sees the other.
"""

import _thread
import math
import os
import sys
from contextlib import suppress

import mlx.core as mx

from pyarray._base.sources import is_plumbing
from pyarray._config import limits
from pyarray._cpython import frames
from pyarray._probe import probe

# Nothing announces that a thread has gone into a signal's handler, so a waiter looks this often.
_POLL_SECONDS = 0.05
_EVERYTHING = math.inf

_queue: list["Reservation"] = []


class Reservation:
    """One evaluation's claim on the budget. Make it on that thread, from `Evaluation.call`."""

    def __init__(self, call: tuple[int, int]) -> None:
        self._thread, self._call = _thread.get_ident(), call
        self._claim: float | None = None  # The memory that it may add, or None while it waits.
        self._is_holding_back = False
        self._wake = _thread.allocate_lock()

    def begin_if_free(self, rise: int, budget: int) -> bool:
        """Begin if the rise fits beside other threads' work, or else join the queue."""
        others = self._claim_beside(rise)
        claimed = sum(
            _EVERYTHING if reservation._claim is None else reservation._claim
            for reservation in others
        )
        if mx.get_active_memory() + claimed + rise > budget:
            self._claim = None
            return False
        self._wake_others()
        return True

    def begin_beside_others(self, rise: int, budget: int) -> bool:
        """Wait until the rise fits. Return False if it does not, even after other threads' work."""
        while True:
            is_alone = not self._claim_beside(None)
            if self.begin_if_free(rise, budget):
                return True
            if is_alone:
                return False
            self._wake.acquire(timeout=_POLL_SECONDS)

    def begin_alone(self) -> None:
        """Wait until no other thread evaluates.

        Call this again after any of the program's own code may have run on this thread.
        """
        while self._claim_beside(_EVERYTHING):
            self._claim = None
            self._wake.acquire(timeout=_POLL_SECONDS)

    def hold_back(self) -> None:
        """Have MLX wait for its work instead of allocating ahead, until this reservation ends."""
        self._is_holding_back = True
        limits.cap(self, 0)

    def end(self) -> None:
        if self._is_holding_back:
            limits.cap(self, None)
        if self in _queue:
            _queue.remove(self)
            self._wake_others()

    def _claim_beside(self, claim: float | None) -> list["Reservation"]:
        """Claim this much memory, and return the reservations that it has to fit beside.

        Those are the ones that came first or have begun, unless their threads are away.
        """
        if self not in _queue:
            self._end_abandoned()
            _queue.append(self)
        self._claim = claim
        queue = _queue.copy()
        place = queue.index(self)
        others = queue[:place] + [
            reservation for reservation in queue[place + 1 :] if reservation._claim is not None
        ]
        return [
            reservation
            for reservation in others
            if reservation._thread != self._thread and not reservation._is_away()
        ]

    def _is_away(self) -> bool:
        """Whether the reserving thread is in the program's code, and may wait for the caller.

        That is a signal's handler, `on_pressure`, or the `write` of a file that MLX saves to.
        """
        for frame in frames.stack(probe.other_threads().get(self._thread)):
            if (id(frame), frame.f_lasti) == self._call:
                return False
            if not is_plumbing(frame.f_code.co_filename):
                break
        return True

    def _end_abandoned(self) -> None:
        """End this thread's earlier reservations, if an interrupt came just as they were to end."""
        for reservation in [
            reservation for reservation in _queue if reservation._thread == self._thread
        ]:
            calls = {(id(frame), frame.f_lasti) for frame in frames.stack(sys._getframe())}
            if reservation._call not in calls - {self._call}:
                reservation.end()

    def _wake_others(self) -> None:
        for reservation in _queue.copy():
            if reservation is not self:
                with suppress(RuntimeError):  # It has been woken already.
                    reservation._wake.release()


def _forget_other_threads() -> None:
    _queue[:] = [
        reservation for reservation in _queue if reservation._thread == _thread.get_ident()
    ]


os.register_at_fork(after_in_child=_forget_other_threads)
