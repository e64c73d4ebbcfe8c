"""Reading pending graphs without evaluating them.

MLX takes a graph apart as it evaluates it, so reading one crashes if another thread is doing that.
"""

import _thread
import io
import threading
from functools import partial
from typing import NamedTuple

import mlx.core as mx

from pyarray._cpython import collector
from pyarray._cpython.locking import lock
from pyarray._holders import threads
from pyarray._native import probe

# MLX's export recurses once a node: 100,000 nodes overflow an ordinary stack.
_STACK_BYTES = 1 << 30


class Size(NamedTuple):
    nodes: int
    """Pending operations."""
    inputs: int
    """The arrays that those need, and that need nothing."""


class Reader:
    def __init__(self) -> None:
        self._waiting, self._blocked = threads.waiting_and_busy()

    def sizes(self, groups: list[list[mx.array]]) -> list[Size] | None:
        """What each group's graph adds to those before it, or None if that is not safe to read."""
        if self._blocked:
            return None
        # MLX lists the graphs in order, so one operation on `mark` after each group parts them.
        mark, arrays = mx.array([]), []
        for group in groups:
            arrays += [*group, mx.negative(mark, stream=mx.cpu)]
        if not (text := self._export([mark, *arrays], mark)):
            return None
        parts = text.partition('"_mark"; }')[2].split('"_mark" ->')[:-1]
        return [
            Size(part.count("shape=rectangle") - 1, part.count("rank=source")) for part in parts
        ]

    def _export(self, arrays: list[mx.array], mark: mx.array) -> str | None:
        """In Graphviz's language."""
        file, done = io.StringIO(), _thread.allocate_lock()

        def work() -> None:
            try:
                export = partial(mx.export_to_dot, file, arrays, _mark=mark)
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


def inputs_among(suspects: list[mx.array], arrays: list[mx.array]) -> list[mx.array] | None:
    """The suspects that the graphs of `arrays` contain, or None if those cannot be read."""
    sizes = Reader().sizes([arrays, *([suspect] for suspect in suspects)])
    if sizes is None:
        return None
    return [suspect for suspect, size in zip(suspects, sizes[1:], strict=True) if not any(size)]
