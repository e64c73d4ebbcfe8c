"""Reading pending graphs without evaluating them.

MLX takes a graph apart as it evaluates it, so reading one crashes if another thread is doing that.
"""

import _thread
import io
import threading
from functools import partial
from types import FrameType

import mlx.core as mx

from pyarray._cpython import collector
from pyarray._cpython.locking import lock
from pyarray._holders import threads
from pyarray._native import probe

# MLX's export recurses once a node: 100,000 nodes overflow an ordinary stack.
_STACK_BYTES = 1 << 30
_WAITING_MODULES = ("threading", "queue", "selectors", "concurrent.futures.thread")


def _is_waiting(top: FrameType) -> bool:
    return top.f_globals.get("__name__") in _WAITING_MODULES and top.f_code.co_name != "run"


class Reader:
    def __init__(self) -> None:
        tops = probe.other_threads()
        self._waiting = {ident: top for ident, top in tops.items() if _is_waiting(top)}
        self._blocked = bool(threads.using_mlx(tops.keys() - self._waiting.keys()))

    def export(self, arrays: list[mx.array], named: dict[str, mx.array]) -> str | None:
        """The graphs in Graphviz's language, or None if they cannot be read safely."""
        if self._blocked:
            return None
        file, done = io.StringIO(), _thread.allocate_lock()

        def work() -> None:
            try:
                export = partial(mx.export_to_dot, file, arrays, **named)
                probe.call_unless_moved(self._waiting, export)
            finally:
                done.release()

        done.acquire()
        with lock, collector.paused():
            usual = threading.stack_size(_STACK_BYTES)
            try:
                threads.start_observer(work)
            except RuntimeError:  # No room for the stack.
                return None
            finally:
                threading.stack_size(usual)
            done.acquire()
        return file.getvalue() or None
