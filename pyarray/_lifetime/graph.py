"""Reading pending graphs without evaluating them."""

import _thread
import io
import threading

import mlx.core as mx

from .registry import lock
from .threads import using_mlx

# MLX's export recurses once a node: 100,000 nodes overflow an ordinary stack.
_STACK_BYTES = 1 << 30


def export(arrays: list[mx.array], named: dict[str, mx.array]) -> str | None:
    """The graphs in Graphviz's language, or None if reading them could crash.

    MLX takes a graph apart as it evaluates it, so no other thread may be doing that.
    """
    if using_mlx():
        return None
    text: list[str] = []
    done = _thread.allocate_lock()

    def work() -> None:
        try:
            file = io.StringIO()
            mx.export_to_dot(file, arrays, **named)
            text.append(file.getvalue())
        finally:
            done.release()

    done.acquire()
    with lock:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            _thread.start_new_thread(work, ())
        except RuntimeError:  # No room for the stack.
            return None
        finally:
            threading.stack_size(usual)
    done.acquire()
    return text[0] if text else None
