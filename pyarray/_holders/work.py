"""Waiting for the work that MLX has in flight, whose temporaries belong to no array."""

from collections.abc import Collection
from contextlib import suppress

import mlx.core as mx

from pyarray._native.streams import all_streams

from . import threads


def wait(idents: Collection[int] | None = None) -> bool:
    """Returns False if another thread, of these or of all, may still be evaluating.

    Its streams are then left alone: it could go on for ever, or be waiting for this thread.
    """
    busy = threads.waiting_and_busy(idents)[1]
    if busy:
        mx.synchronize(mx.cpu)
    for stream in all_streams():
        if stream.device.type == mx.gpu:
            with suppress(RuntimeError):  # Only its own thread can wait for it.
                mx.synchronize(stream)
        elif not busy:
            mx.synchronize(stream)
    return not busy
