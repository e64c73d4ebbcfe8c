"""Reading pending graphs without evaluating them.

MLX takes a graph apart as it evaluates it, so reading one crashes if another thread is doing that.
Beside a thread that may be, what is safe goes by streams: a thread evaluates only on its own.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import mlx.core as mx

from pyarray._holders import threads
from pyarray._model import loader
from pyarray._model.interface import Graph, Model, Size
from pyarray._probe import probe

T = TypeVar("T")


def buffer_size(array: mx.array) -> int | None:
    """Return the size of the array's buffer, or None if the array is still pending."""
    try:
        return mx.get_array_buffer_size(array)
    except ValueError:
        return None


def _safely(read: Callable[[], T], beside_unseen: Callable[[], T] | None = None) -> T:
    """Call `read` while no other thread evaluates, or raise BlockingIOError.

    `beside_unseen` is called instead if a thread may have begun to evaluate before the probe was
    watching.
    """
    if not probe.other_threads():
        return probe.call_unless_evaluating(read)
    probe.make_ready()
    token = object()
    try:
        probe.watch(token)  # So that a thread which wakes now is seen.
        if not threads.any_busy(probe.unseen_threads()):
            return probe.call_unless_evaluating(read)
        if beside_unseen:
            return probe.call_unless_evaluating(beside_unseen)
        raise BlockingIOError
    finally:
        probe.unwatch(token)


def read(model: Model, roots: list[mx.array], resident: list[mx.array]) -> Graph | None:
    """Return a copy of the arrays' pending graph, or None if nothing is pending.

    Raises BlockingIOError if another thread may be evaluating the graph.
    """
    try:
        return _safely(partial(model.read, roots, resident=resident))
    except BlockingIOError:
        return model.read(roots, resident=resident, on_default_streams=True)


def sizes(groups: list[list[mx.array]], evaluated: Graph | None = None) -> list[Size | None]:
    """Measure each group's pending graph, leaving out what earlier groups' graphs have.

    The entry is None for a group whose graph cannot be read.
    """
    unread: list[Size | None] = [None] * len(groups)
    if not (model := loader.load_if_possible()):
        return unread
    # The thread that made one of these during a recording was in no older evaluation.
    recent = [array for group in groups for array in group if probe.birth_stack(array)]
    measure = partial(model.sizes, groups, evaluated=evaluated)
    try:
        return _safely(measure, partial(measure, on_streams_of=recent) if recent else None)
    except BlockingIOError:
        return unread


def inputs_among(candidates: list[mx.array], arrays: list[mx.array]) -> list[mx.array] | None:
    """Return the candidates that are in the graphs of `arrays`, or None if those cannot be read."""
    if not (model := loader.load_if_possible()):
        return None
    try:
        contained = model.contains(read(model, arrays, []), candidates)
    except BlockingIOError:
        return None
    return [candidate for candidate, is_in in zip(candidates, contained, strict=True) if is_in]
