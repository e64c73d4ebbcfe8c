"""The lock around pins and freeing."""

import _thread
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
