"""What the tests of `fit` and of `chunk` share."""

import _thread
import functools
import signal
from contextlib import contextmanager

import mlx.core as mx
from conftest import active, is_pending

import pyarray as pa
from pyarray._native.model import loader


@contextmanager
def fitting(room, **options):
    """Asserts that MLX's peak counter stays within the budget."""
    limit = active() + int(room)
    mx.reset_peak_memory()
    with pa.record() as recording, pa.budget(limit, fit=True, **options):
        yield recording
    assert mx.get_peak_memory() <= limit


def cut_and_evaluated(result, pieces_of):
    """Returns into how many regions its graph fell."""
    model = loader.load()
    graph = model.read([result])
    steps = model.plan(graph, pieces_of=pieces_of)["steps"]
    regions = len(model.savings(graph, steps))
    progress = model.begin_plan(graph, steps, [result], [])
    while model.rise_ahead(progress) is not None:
        model.evaluate_stage(progress)
    assert not is_pending(result)
    return regions


@contextmanager
def between_stages(action, *, after, before):
    """Call `action` once, as a signal's handler, when one array is computed and another is not."""

    class Again:  # Dropped once the handler has returned, so the signal is always pending.
        __del__ = staticmethod(functools.partial(_thread.interrupt_main, signal.SIGUSR2))

    def handle(*_):
        if not is_pending(after) and is_pending(before):
            return action()
        return Again()

    earlier = signal.signal(signal.SIGUSR2, handle)
    try:
        Again()
        yield
    finally:
        signal.signal(signal.SIGUSR2, lambda *_: None)
        signal.signal(signal.SIGUSR2, earlier)
