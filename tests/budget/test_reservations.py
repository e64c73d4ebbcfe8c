"""A budget with `fit` beside other threads, signals and Ctrl-C."""

import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import mlx.core as mx
import numpy as np
import pytest
from support.memory import MIB, active, bits, is_pending, ready
from support.planning import BLOCK, between_stages, chain, fitting, when_memory_has_moved

import pyarray as pa
from pyarray._budget import reservations

pytestmark = pytest.mark.interpreter


def until_queued(count):
    while len(reservations._queue) < count:
        os.sched_yield()


@contextmanager
def a_running_evaluation():
    """Another thread stays inside MLX, since nothing reads the pipe that it saves to."""
    reader, writer = os.pipe()
    with ThreadPoolExecutor(1) as pool, open(reader, "rb") as pipe, open(writer, "wb") as end:

        class Pipe:  # Its `write` runs no Python.
            closed, write, tell, seek = False, end.write, int, int

        saved = pool.submit(lambda: (mx.save(Pipe(), mx.arange(MIB // 4)), end.close()))
        pipe.read(1)
        try:
            yield
        finally:
            pipe.read()
            saved.result(60)


def test_a_planned_evaluation_goes_before_those_that_came_later():
    def planned():
        made.append(chain()[0])
        mx.eval(made)

    def small():
        total = ready(mx.arange(4).sum())
        return is_pending(made[0]), total.item()

    made = []
    with pa.budget(active() + 20 * BLOCK, fit=True), ThreadPoolExecutor(2) as pool:
        with a_running_evaluation():
            assert pool.submit(lambda: mx.arange(4).sum().item()).result(60) == 6
            first = pool.submit(planned)
            while not made:
                os.sched_yield()
            until_queued(2)
            second = pool.submit(small)
            until_queued(3)
        assert (first.result(60), second.result(60)) == (None, (False, 6))
    assert reservations._queue == []


def test_a_copy_that_does_not_fit_beside_an_evaluation_waits_for_it():
    with pa.budget(active() + 6 * MIB, fit=True), ThreadPoolExecutor(1) as pool:
        with a_running_evaluation():
            assert pool.submit(mx.array, np.ones(100, np.float32)).result(60).size == 100
            before, copy = mx.get_active_memory(), pool.submit(mx.array, np.ones(MIB, np.float32))
            until_queued(2)
            assert mx.get_active_memory() == before and not copy.done()
        assert copy.result(60).size == MIB


def test_a_copy_waits_for_a_planned_evaluation():
    def load():
        loading.wait(60)
        return mx.array(np.ones(16 * BLOCK, np.uint8)), is_pending(gradient)

    def let_the_loader_ask():
        loading.set()
        until_queued(2)

    (gradient, first), loading = chain(80), threading.Event()
    with ThreadPoolExecutor(1) as pool, pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            reservations, "is_plumbing", bool
        )  # The handler is only there to pick the moment.
        with fitting(30 * BLOCK), between_stages(let_the_loader_ask, after=first, before=gradient):
            loaded = pool.submit(load)
            mx.eval(gradient)
            assert loaded.result(60)[1] is False


@pytest.mark.parametrize("moves", [1, 3])
def test_a_handler_may_join_a_worker_that_evaluates(moves):
    def work():
        stop.wait(60)
        return mx.array(np.ones(4, np.float32)).sum().item()

    def shut_down():
        stop.set()
        seen.append((worker.result(60), is_pending(gradient)))

    expected, gradient, stop, seen = bits(chain()[0]), chain()[0], threading.Event(), []
    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(work)
        with fitting(14 * BLOCK), when_memory_has_moved(moves, shut_down):
            mx.eval(gradient)
    assert seen == [(4, True)] and bits(gradient) == expected


@pytest.mark.parametrize("options", [{}, {"chunk": True}, {"soft": True}])
@pytest.mark.native
def test_a_handler_may_save_what_is_being_evaluated_within_the_budget(options):
    def save():
        assert is_pending(weights)
        mx.save(checkpoint, weights.astype(mx.float16))

    expected, weights = ready((chain()[0] - 1).astype(mx.float16)).tolist(), chain()[0] - 1
    checkpoint = io.BytesIO()
    with fitting(14 * BLOCK, **options), when_memory_has_moved(2, save):
        mx.eval(weights)
    assert np.load(io.BytesIO(checkpoint.getvalue())).tolist() == expected


def test_a_handler_that_needs_the_room_gets_it_by_finishing_the_plan():
    gradient, seen = chain()[0], []
    with fitting(14 * BLOCK), when_memory_has_moved(2, lambda: seen.append(spike(11).item())):
        mx.eval(gradient)
    assert seen == [11 * BLOCK // 4 - 1]


def spike(blocks):
    return mx.arange(blocks * BLOCK // 4).max()


def test_a_handler_that_runs_as_an_unplanned_evaluation_ends_is_within_the_budget():
    def evaluate():
        mx.eval(gradient)

    gradient, first = chain()[0], mx.arange(BLOCK)
    with fitting(20 * BLOCK), between_stages(evaluate, after=first, before=gradient):
        mx.eval(first)
    assert not is_pending(gradient)


def ctrl_c():
    raise KeyboardInterrupt


def two_gradients():
    def loss(pair):
        x, y = pair
        for _ in range(40):
            x = mx.abs(x) * x * y
        return x.sum()

    return mx.grad(loss)(ready([mx.linspace(0, 1, BLOCK // 4), mx.ones(BLOCK // 4) * 0.99]))


@pytest.mark.parametrize("moves", range(1, 10))
def test_after_ctrl_c_the_rest_fits_the_budget_that_it_had_fitted(moves):
    expected, gradients = bits(ready(two_gradients())), two_gradients()
    with fitting(1.02 * pa.estimate(gradients, fit=True).bytes):
        with pytest.raises(KeyboardInterrupt), when_memory_has_moved(moves, ctrl_c):
            mx.eval(gradients)
        assert any(map(is_pending, gradients))
        assert mx.arange(3).sum().item() == 3 and any(map(is_pending, gradients))
        assert bits(gradients) == expected  # One at a time, as a checkpoint may be written.


@pytest.mark.native
def test_an_interrupted_plan_keeps_nothing_alive():
    before, gradient = active(), chain()[0]
    with fitting(14 * BLOCK):
        with pytest.raises(KeyboardInterrupt), when_memory_has_moved(3, ctrl_c):
            mx.eval(gradient)
        assert active() > before + 2 * BLOCK
        del gradient
        assert active() == before and reservations._queue == []


def test_arrays_made_in_the_middle_of_an_evaluation_do_not_cost_it_its_lines():
    def make_and_evaluate():
        made.extend(ready(mx.arange(4) + 1) for _ in range(2))

    def build():
        large = mx.arange(20 * BLOCK // 4)
        early = large.max()
        return early, mx.cumsum(mx.broadcast_to(early, (5 * BLOCK // 4,))).max()

    made = []
    with fitting(21 * BLOCK) as recording:
        early, last = build()
        with between_stages(make_and_evaluate, after=early, before=last):
            mx.eval(last)
    largest = recording.report.peak.temporaries[0]
    assert made and largest.site.endswith(f":{build.__code__.co_firstlineno + 1}")
