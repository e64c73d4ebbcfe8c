"""A budget with `fit`. `test_random_graphs.py` has its property tests."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
from support.memory import MIB, about, active, bits, is_pending, plain_megabyte, ready
from support.planning import BLOCK, between_stages, chain, fitting, sines
from support.training_cases import CASES, dropout

import pyarray as pa
from pyarray._probe import probe


@pytest.mark.parametrize("case", CASES)
def test_training_takes_half_of_its_memory_with_the_same_bits(case):
    build = case()
    mx.random.seed(1)
    plain = build()
    waiting = pa.estimate(plain).least_bytes  # Below this, staging alone is no help.
    expected = bits(ready(plain))
    mx.random.seed(1)
    with fitting(waiting / 2) as recording:
        fitted = ready(build())
    assert bits(fitted) == expected
    assert 1 <= recording.report.peak.fitted.work <= 2


def test_a_long_chain_keeps_a_state_every_so_often():
    gradient, _ = chain(400)
    lowest = pa.estimate(gradient, fit=True)
    assert lowest.bytes < 3 * 400**0.5 * BLOCK and lowest.work <= 2


def test_a_very_deep_graph_is_planned_on_a_small_stack():
    def lowest():
        total = mx.zeros(128)
        for _ in range(20_000):
            total = total + mx.arange(128.0)
        with fitting(pa.estimate(total, fit=True).bytes):
            return total.tolist()[1]

    earlier = threading.stack_size(512 << 10)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(lowest).result() == 20_000
    finally:
        threading.stack_size(earlier)


def test_more_room_takes_less_arithmetic():
    def work(blocks):
        gradient, _ = chain()
        with fitting(blocks * BLOCK) as recording:
            mx.eval(gradient)
        return recording.report.peak.fitted.work

    assert 2 >= work(12) > work(20) > work(32) > work(43) == 1


def test_what_fits_is_left_alone_and_nothing_waits():
    gradient, _ = chain()
    with fitting(2 * pa.estimate(gradient).bytes) as recording:
        mx.async_eval(gradient)
        assert probe.in_flight()
    assert recording.report.peak.fitted is None


def test_a_node_that_python_holds_keeps_its_value():
    expected = bits(ready(chain()))
    gradient, first = chain()
    with fitting(14 * BLOCK):
        mx.eval(gradient)
    assert not is_pending(first) and bits([gradient, first]) == expected


@pytest.mark.parametrize("read", [np.array, mx.async_eval, memoryview, mx.array.tolist])
def test_every_way_to_evaluate_is_fitted(read):
    expected, (gradient, _) = bits(chain()[0]), chain()
    with fitting(14 * BLOCK):
        read(gradient)
    assert bits(gradient) == expected


def test_a_cached_plan_serves_other_values_and_not_other_holders():
    for scale, is_held in [(1.0, False), (2.0, False), (3.0, True)]:
        expected, (gradient, first) = bits(chain(scale=scale)), chain(scale=scale)
        first = first if is_held else None
        with fitting(13 * BLOCK):
            mx.eval(gradient)
        assert bits(gradient) == expected[:1]
    assert bits(first) == expected[1:]


def test_a_refusal_changes_nothing_and_names_a_budget_that_works():
    gradient, first = chain()
    before, plain = active(), pa.estimate(gradient).bytes
    with pytest.raises(pa.MemoryBudgetError, match="not started") as caught, fitting(4 * BLOCK):
        mx.eval(gradient)
    assert active() == before and pa.estimate(gradient).bytes == plain and is_pending(first)
    with pa.budget(re.search('budget of "(.+)"', str(caught.value))[1], fit=True) as guard:
        mx.eval(gradient)
    assert mx.get_peak_memory() <= guard.bytes < before + plain / 3


def test_pressure_comes_only_when_no_plan_fits():
    cache, asked = [plain_megabyte() for _ in range(3)], []

    def evict(needed):
        asked.append(needed)
        cache.clear()

    for room, calls in [(14 * BLOCK, 0), (2 * BLOCK, 1)]:
        gradient, _ = chain()
        short = pa.estimate(gradient, fit=True).bytes - room
        with fitting(room, on_pressure=evict):
            mx.eval(gradient)
        assert asked == [short] * calls


@pytest.mark.parametrize("read", [mx.eval, np.array, memoryview])
@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_an_error_between_stages_comes_once_and_leaves_a_graph_that_is_right(error, read):
    def fail():
        raise error

    expected, (gradient, first) = bits(chain()), chain()
    limit = mx.set_cache_limit(123 * MIB)
    with fitting(14.5 * BLOCK):
        with pytest.raises(error), between_stages(fail, after=first, before=gradient):
            read(gradient)
        assert is_pending(gradient)
        mx.eval(mx.ones(2))
    assert mx.set_cache_limit(limit) == 123 * MIB
    assert bits([gradient, first]) == expected


def test_the_rest_is_planned_again_if_more_is_active_than_was_modelled():
    def results():
        """The first stage leaves little, since the next operation does not fit beside it."""
        early = mx.arange(20 * BLOCK // 4).max()
        later = (mx.arange(20 * BLOCK // 4) + early).max()
        return early, mx.grad(lambda x: sines(x).sum())(mx.linspace(0, 1, BLOCK // 4) / later)

    def allocate():
        surprise.append(mx.array(np.zeros(10 * BLOCK, np.uint8)))

    expected, (early, gradient), surprise = bits(results()), results(), []
    with fitting(32 * BLOCK), between_stages(allocate, after=early, before=gradient):
        mx.eval(gradient)
    assert surprise and bits([early, gradient]) == expected


def test_two_threads_fit_at_once_in_one_budget():
    expected, meeting = bits(chain()[0]), threading.Barrier(2)

    def work(_):
        gradients = [chain()[0] for _ in range(4)]
        with pa.budget(limit, fit=True):
            meeting.wait(30)
            return [bits(gradient) for gradient in gradients]

    limit = active() + 30 * BLOCK
    mx.reset_peak_memory()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, range(2))) == [[expected] * 4] * 2
    assert mx.get_peak_memory() <= limit


def test_inside_a_transformation_nothing_is_rewired():
    def loss(x):
        return ready(sines(x)).sum()

    x = ready(mx.linspace(0, 1, BLOCK // 4))
    expected = bits(mx.grad(loss)(x))
    with pytest.raises(pa.MemoryBudgetError, match="not started"), fitting(14 * BLOCK):
        mx.grad(loss)(x)
    with fitting(90 * BLOCK):
        assert bits(mx.grad(loss)(x)) == expected


def test_the_tightest_strict_budget_decides():
    gradient, _ = chain()
    with fitting(30 * BLOCK), pa.budget(active() + 20 * BLOCK, strict=True):
        with pytest.raises(pa.MemoryBudgetError, match="not started"):
            mx.eval(gradient)
        with fitting(14 * BLOCK):
            mx.eval(gradient)


def test_a_file_is_never_read_twice(tmp_path):
    def lowest(make):
        made = make()
        other = mx.arange(MIB * 1.0) * made.sum()
        result = (made * (other[::-1] + other).sum()).sum()
        del made, other
        return pa.estimate(result, fit=True).bytes

    mx.save(tmp_path / "ones.npy", mx.ones(MIB))
    assert lowest(lambda: mx.arange(MIB * 1.0)) == about(8 * MIB)
    assert lowest(lambda: mx.load(tmp_path / "ones.npy")) == about(12 * MIB)


def test_the_report_says_what_was_done_and_its_figures_agree():
    build = dropout()
    before, plain = active(), pa.estimate(build()).bytes
    with fitting(plain / 4) as recording:
        for _ in range(3):
            mx.eval(build())
    peak = recording.report.peak
    assert peak.fitted.evaluations == 3 and 1 < peak.fitted.work < 2
    assert peak.fitted.plain_bytes == pytest.approx(before + plain, rel=0.01)
    assert sum(row.bytes for row in peak.temporaries) <= plain / 4 and peak.explained > 0.9
    for shown in (repr(peak), peak._repr_html_()):
        assert "3 evaluations that would have reached" in shown
