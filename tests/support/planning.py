"""What the tests of `fit` and of `chunk` share."""

import _thread
import functools
import signal
from contextlib import contextmanager

import mlx.core as mx

import pyarray as pa
from pyarray._model import loader
from support.memory import MIB, active, is_pending, ready

BLOCK = MIB // 4


def sines(x, links=40):
    for _ in range(links):
        x = mx.sin(x)
    return x


def chain(links=40, scale=1.0):
    """A pending gradient that keeps a block for each link, and its forward pass's first node."""
    first = []

    def loss(x):
        first.append(mx.sin(x))
        return sines(first[0], links - 1).sum()

    return mx.grad(loss)(ready(mx.linspace(0, scale, BLOCK // 4))), first[0]


@contextmanager
def fitting(room, **options):
    """Asserts that MLX's peak counter stays within the budget."""
    limit = active() + int(room)
    mx.reset_peak_memory()
    with pa.record() as recording, pa.budget(limit, fit=True, **options):
        yield recording
    assert mx.get_peak_memory() <= limit


def cut_and_evaluated(result, pieces_of, graph=None):
    """Returns into how many regions its graph fell. `graph` can be its graph on another device."""
    model = loader.load()
    graph = graph or model.read([result])
    steps = model.plan(graph, pieces_of=pieces_of)["steps"]
    regions = len(model.savings(graph, steps))
    progress = model.begin_plan(graph, steps, [result], [])
    while model.rise_ahead(progress) is not None:
        model.evaluate_stage(progress)
    assert not is_pending(result)
    return regions


@contextmanager
def as_a_handler(action, is_due):
    """Call `action` once, as a signal's handler, at the first chance when `is_due()`."""

    class Again:  # Dropped once the handler has returned, so the signal is always pending.
        __del__ = staticmethod(functools.partial(_thread.interrupt_main, signal.SIGUSR2))

    def handle(*_):
        if not is_due():
            return Again()
        action()

    earlier = signal.signal(signal.SIGUSR2, handle)
    try:
        Again()
        yield
    finally:
        signal.signal(signal.SIGUSR2, lambda *_: None)
        signal.signal(signal.SIGUSR2, earlier)


def between_stages(action, *, after, before):
    """When one array is computed and another is not."""
    return as_a_handler(action, lambda: not is_pending(after) and is_pending(before))


def when_memory_has_moved(times, action):
    """After about so many stages."""

    def is_due():
        if abs(mx.get_active_memory() - levels[-1]) > 4096:
            levels.append(mx.get_active_memory())
        return len(levels) > times

    levels = [active()]
    return as_a_handler(action, is_due)
