"""Starting pyarray's own threads, for the report on SIGUSR1 and for `attach`."""

# By name, and before the program runs: gevent would make greenlets of them.
from _thread import allocate_lock, get_ident, start_new_thread
from collections.abc import Callable

running: set[int] = set()


def start(function: Callable[[], None]) -> None:
    """Start a thread that evaluates nothing, unseen by `threading`."""
    started = allocate_lock()

    def observe() -> None:
        running.add(get_ident())
        started.release()
        try:
            function()
        finally:
            running.discard(get_ident())

    started.acquire()
    start_new_thread(observe, ())
    started.acquire()
