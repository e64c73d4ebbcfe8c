"""Waiting for the work that MLX has in flight, whose temporaries belong to no array."""

import os
from collections.abc import Collection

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
    """Wait for every stream. False if another thread, of these or of all, may have work in flight.

    Beside a busy thread only the default stream is waited for: the thread could go on for ever, be
    waiting for this one, or be in the middle of a stream that any thread may use.
    """
    if threads.waiting_and_busy(idents)[1]:
        wait_for_default_stream()
        return False
    if _is_forked():
        return True
    out_of_reach = [stream for stream in all_streams() if not _wait_for(stream)]
    return not (out_of_reach and threads.using_mlx(idents))


def _wait_for(stream: mx.Stream) -> bool:
    """False for another thread's stream on a GPU, which only that thread can wait for."""
    try:
        mx.synchronize(stream)
    except RuntimeError as error:
        if "current thread" not in str(error):
            raise
        return False
    return True
