"""Other threads, held at a known point by events."""

import io
import os
import queue
import sys
import threading
from contextlib import contextmanager

import mlx.core as mx


@contextmanager
def paused_thread(function):
    """Run `function(pause)` on a thread that stays in `pause()` for the length of the block."""
    ready, done = threading.Event(), threading.Event()

    def pause():
        ready.set()
        done.wait(30)

    thread = threading.Thread(target=function, args=(pause,), name="worker")
    thread.start()
    try:
        assert ready.wait(30)
        yield
    finally:
        done.set()
        thread.join()


@contextmanager
def blocked_thread():
    """One that can reach MLX, and is idle in C code, where an evaluation would be too."""
    (reader, writer), ready = os.pipe(), threading.Event()

    def work():
        ready.set()
        os.read(reader, mx.float32.size)

    (thread := threading.Thread(target=work)).start()
    try:
        assert ready.wait(30)
        while sys._current_frames()[thread.ident].f_code is not work.__code__:
            os.sched_yield()
        yield
    finally:
        os.close(writer)
        thread.join()
        os.close(reader)


@contextmanager
def inside_an_evaluation():
    """Keep another thread in a call that evaluates. Gives a pending array of that thread's."""
    made, leave = queue.SimpleQueue(), queue.SimpleQueue()

    class Slow(io.BytesIO):
        def write(self, data):
            if not self.tell():
                made.put(mx.ones(2) + 1)
                leave.get(timeout=300)
            return super().write(data)

    (thread := threading.Thread(target=lambda: mx.save(Slow(), mx.array(1)))).start()
    try:
        yield made.get(timeout=30)
    finally:
        leave.put(None)
        thread.join()


def on_thread(function):
    thread = threading.Thread(target=function, name="worker")
    thread.start()
    thread.join()
