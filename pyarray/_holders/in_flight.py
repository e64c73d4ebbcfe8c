"""Waiting for the work that MLX has in flight, whose temporaries belong to no array.

Only a measurement that the user asks for may do this. A wait takes the error of failed work, starts
each stream's thread, and never ends if that work needs something of the waiter.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import mlx.core as mx

from pyarray._base import forks
from pyarray._probe.streams import all_streams

from . import threads


@contextmanager
def waited_for(idents: Collection[int] | None = None) -> Iterator[bool]:
    """Wait for every stream. If work had failed, its error is raised once the block has run.

    The block gets False if another thread, among `idents` if those are given, may have work in
    flight. Beside a busy thread only the default stream is waited for: the thread could go on for
    ever, be waiting for this one, or be in the middle of a stream that any thread may use.
    """
    is_busy, out_of_reach, failures = threads.any_busy(idents), False, []
    streams = [None] if is_busy else all_streams()
    # For its parent's streams, a forked child would wait for ever.
    for stream in () if forks.has_parents_streams else streams:
        try:
            mx.synchronize(stream)
        except RuntimeError as error:
            # Only its own thread can wait for a stream on a GPU.
            if "current thread" in str(error):
                out_of_reach = True
            else:
                failures.append(error)
    try:
        yield not is_busy and not (out_of_reach and threads.using_mlx(idents))
    finally:
        if failures:
            raise failures.pop(0)


def wait(idents: Collection[int] | None = None) -> bool:
    """Wait for MLX's work in flight. Return False if another thread may still have some."""
    with waited_for(idents) as is_settled:
        return is_settled
