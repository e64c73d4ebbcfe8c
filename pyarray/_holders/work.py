"""Waiting for the work that MLX has in flight, whose temporaries belong to no array."""

import os
from collections.abc import Collection
from contextlib import suppress

import mlx.core as mx

from pyarray._native.streams import all_streams

from . import threads

_PID = os.getpid()


def _is_forked() -> bool:
    """A forked child has its parent's streams without their threads, and would wait for ever."""
    return os.getpid() != _PID


def wait_for_default_stream() -> None:
    if not _is_forked():
        mx.synchronize()


def wait(idents: Collection[int] | None = None) -> bool:
    """Returns False if another thread, of these or of all, may still be evaluating.

    Its streams are then left alone: it could go on for ever, or be waiting for this thread.
    """
    busy = threads.waiting_and_busy(idents)[1]
    if _is_forked():
        return not busy
    if busy:
        mx.synchronize(mx.cpu)
    for stream in all_streams():
        if stream.device.type == mx.gpu:
            with suppress(RuntimeError):  # Only its own thread can wait for it.
                mx.synchronize(stream)
        elif not busy:
            mx.synchronize(stream)
    return not busy
