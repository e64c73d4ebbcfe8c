"""The lock around pins and freeing."""

import _thread
import os
import sys


class Lock(_thread.RLock):  # type: ignore[misc]
    """A reentrant lock that an interrupt cannot leave held."""

    if sys.version_info >= (3, 14):
        # There, a signal can be handled between a C `__enter__` and the start of its block.
        def __enter__(self) -> None:
            before = self._recursion_count()
            try:
                self.acquire()
            except BaseException:
                if self._recursion_count() > before:
                    self.release()
                raise


lock = Lock()
"""Held while pins change and from checking them to freeing. Finalizers may re-enter it."""


def is_held_here() -> bool:
    """Whether this thread holds the lock, so that pyarray is halfway through something."""
    return bool(lock._is_owned())  # type: ignore[attr-defined]


def _free_in_child() -> None:
    """Release the lock in a forked child, if the thread that held it is not there."""
    if not is_held_here():
        lock._at_fork_reinit()  # type: ignore[attr-defined]


os.register_at_fork(after_in_child=_free_in_child)
