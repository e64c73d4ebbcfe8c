"""Pausing the garbage collector, and asking it what an object refers to."""

import gc
import os
import threading

from pyarray._base.interrupt_safe import InterruptSafeContext

collect = gc.collect
referents = gc.get_referents

_pausers: set[int] = set()


class paused(InterruptSafeContext):
    """A `with` block in which no garbage is collected, so that inspecting frees nothing.

    Not a generator: a walk would reach its frame, which ends up referring to the walk's caller.
    """

    def __enter__(self) -> None:
        self._is_open = gc.isenabled()
        if self._is_open:
            _pausers.add(threading.get_ident())
        gc.disable()

    def _close(self) -> None:
        if self._is_open:
            gc.enable()
            _pausers.discard(threading.get_ident())


def _resume_in_child() -> None:
    """Enable the collector in a forked child, if the thread that paused it is not there."""
    if _pausers - {threading.get_ident()}:
        _pausers.clear()
        gc.enable()


os.register_at_fork(after_in_child=_resume_in_child)
