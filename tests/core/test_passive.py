"""Scopes, sweeps, lists and recordings leave MLX's streams, errors and threads as they were."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import mlx.core as mx
import mlx.nn as nn
import pytest
from structlog.testing import capture_logs
from support.backend import ON_GPU
from support.memory import MIB, about, active, megabyte, plain_megabyte
from support.processes import run_code
from support.threads import blocked_thread, inside_an_evaluation

import pyarray as pa
from pyarray._probe import probe

pytestmark = pytest.mark.native


@pytest.fixture(scope="module")
def side():
    return mx.new_stream(mx.cpu)


def off_the_main_thread(test):
    """On that one, MLX may raise the error of failed work from the `async_eval` itself."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(test, *args, **kwargs).result()

    return run


def failing(stream):
    """Work whose error MLX keeps for whoever next waits for the stream."""
    result = mx.linalg.inv(mx.zeros((3, 3), stream=stream), stream=stream)
    mx.async_eval(result)
    return result


def in_a_scope():
    with pa.scope(include_untracked=True):
        return [mx.array([1.0])]


def in_a_recording():
    with pa.record():
        for i in range(40):
            mx.array(i).item()


def in_a_budget():
    with pa.budget("1 GiB", strict=True):
        mx.array(1).item()


PASSIVE = {
    "scope": in_a_scope,
    "sweep": lambda: (pa.from_value(1), pa.sweep()),
    "free": lambda: pa.free(mx.array([1.0])),
    "set": lambda: pa.from_value(1).set(2),
    "live_arrays": lambda: repr(pa.live_arrays()),
    "why": lambda: pa.why(mx.array(1), shared=True),
    "record": in_a_recording,
    "budget": in_a_budget,
}


@pytest.mark.once
@pytest.mark.parametrize("verb", PASSIVE.values(), ids=PASSIVE)
@pytest.mark.parametrize("on_default_stream", [False, True])
@off_the_main_thread
def test_the_error_of_failed_work_is_left_for_its_reader(verb, on_default_stream):
    result = failing((mx.default_stream if on_default_stream else mx.new_stream)(mx.cpu))
    verb()
    with pytest.raises(RuntimeError, match="LU factorization"):
        result.tolist()


@off_the_main_thread
def test_many_views_of_failed_work_are_listed_without_taking_its_error():
    side = mx.new_stream(mx.cpu)
    result = mx.linalg.inv(mx.zeros((600, 1, 1), stream=side), stream=side)
    mx.async_eval(rows := mx.split(result, 600, stream=side))
    assert sum(record.shared for record in pa.live_arrays()) >= len(rows)
    with pytest.raises(RuntimeError, match="LU factorization"):
        rows[0].tolist()


@off_the_main_thread
def test_a_budget_with_room_does_not_wait_in_order_to_clear_the_cache():
    with pa.budget(active() + 2 * MIB):
        kept, _ = plain_megabyte(), mx.clear_cache()
        result = failing(mx.default_stream(mx.cpu))
        for size in (MIB // 2, MIB * 3 // 4):
            mx.array(memoryview(bytes(size)))
        # Metal's allocator trims its own cache to the limit, so there only the last one is left.
        assert mx.get_cache_memory() >= (size if ON_GPU else kept.nbytes + 1)
        with pytest.raises(RuntimeError, match="LU factorization"):
            result.tolist()


@off_the_main_thread
def test_a_measurement_that_waits_finishes_and_then_raises_the_error():
    side, view = mx.new_stream(mx.cpu), plain_megabyte()[:1]
    _result = failing(side)
    with capture_logs() as logs, pytest.raises(RuntimeError, match="LU factorization"):
        pa.log_arrays()
    assert logs[-1]["event"] == "pyarray.totals"
    _result = failing(side)
    with pytest.raises(RuntimeError, match="LU factorization"):
        pa.compact(view)
    assert mx.get_array_buffer_size(view) < MIB // 16


@pytest.mark.interpreter
@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="needs Linux's list of threads")
def test_nothing_starts_a_thread_or_imports_numpy():
    """A stream gets its thread when it is first used or waited for."""
    code = """
        import os, sys, mlx.core as mx, pyarray as pa
        count = lambda: len(os.listdir("/proc/self/task"))
        before, _unused = count(), mx.new_stream(mx.cpu)
        with pa.record(), pa.budget("1 GiB", strict=True):
            total = mx.array(0)
            for _ in range(100):
                with pa.scope(include_untracked=True) as scope:
                    total, dropped = scope.keep(total + 1), total * 2
            pa.track(dropped := mx.ones(1)), pa.sweep(), pa.free(mx.ones(1)), pa.live_arrays()
        print(count() - before, "numpy" in sys.modules)
        """
    assert run_code(code).stdout == "0 False\n"


def test_a_scope_and_a_recording_make_no_array_before_the_program_does():
    code = """
        import os, mlx.core as mx, pyarray as pa
        with pa.record(), pa.budget("1 GiB"), pa.scope(include_untracked=True):
            pass
        print(mx.get_peak_memory())
        with pa.scope(include_untracked=True):
            x = mx.ones(3)
        os.environ["MLX_DISABLE_COMPILE"] = "1"
        print(mx.compile(lambda x: x * x.sum().item())(mx.ones(1)).tolist())
        """
    assert run_code(code).stdout == "0\n[1.0]\n"


def test_work_is_in_flight_until_something_waits_for_it():
    with pa.scope():
        mx.async_eval(first := mx.ones(1) + 1)
        mx.async_eval(second := first + 1)
        first.item()
        assert probe.in_flight()
        second.item()
        assert not probe.in_flight()
        mx.async_eval(second + 1)
        assert pa.free(mx.ones(1)).in_flight
        mx.synchronize()
        assert not pa.free(mx.ones(1)).in_flight


@pytest.mark.parametrize("waits", [False, True])
def test_a_report_calls_nothing_unowned_that_may_be_in_flight(waits):
    with pa.record() as recording:
        _pending = plain_megabyte() + 1
        mx.async_eval(started := mx.ones(1) + 1)
        if waits:
            mx.eval(started)
    totals = recording.report.totals
    expected = (about(MIB), 0) if waits else (0, about(MIB))
    assert (totals.unowned_bytes, totals.in_flight_bytes) == expected


def test_a_buffer_that_work_is_reading_comes_back_when_that_ends(side):
    x, before = megabyte(2.0), active()
    with pa.pinned(total := mx.sum(x, stream=side)):
        mx.async_eval(total)
        assert len(pa.sweep().freed) == 1
    assert total.item() == MIB // 2
    mx.synchronize(side)
    assert before - active() == about(MIB)


@pytest.mark.interpreter
@pytest.mark.parametrize("on_side_stream", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_an_idle_thread_does_not_hide_a_growing_graph(on_side_stream, in_place, side):
    state = {
        "count": mx.array(0),
        "merely lazy": mx.ones(2, stream=side if on_side_stream else None),
    }

    def step():
        with mx.stream(side) if on_side_stream else nullcontext():
            for _ in range(5):
                if in_place:
                    state["count"] += 1
                else:
                    state["count"] = state["count"] + 1
        mx.eval(mx.ones(4) * 2)

    with blocked_thread():
        report = pa.find_leaks(step)
    assert [(f.kind, f.detail) for f in report.findings] == [
        ("pending_graph", "+80 pending operations")
    ]


def test_while_watching_only_an_evaluation_stops_a_graph_from_being_read():
    def nodes():
        return next(g.pending_nodes for g in pa.snapshot().groups if g.path[-1].name == "pending")

    pending = -mx.array(1.0)
    with pa.record():
        with blocked_thread():
            assert nodes() == 1
        with inside_an_evaluation():
            assert nodes() is None and probe.in_flight()
        assert nodes() == 1 and pending.size


@pytest.mark.interpreter
def test_an_evaluation_that_began_before_watching_did_keeps_its_graph_from_being_read():
    with inside_an_evaluation() as theirs, pa.record():
        ours = -mx.array(1.0)
        read = {g.path[-1].name: g.pending_nodes for g in pa.snapshot().groups}
        with pytest.raises(pa.PyArrayError, match="another thread may be evaluating"):
            pa.estimate(theirs)
    assert (read["ours"], read["theirs"]) == (1, None) and ours.size


@pytest.mark.parametrize(
    "look",
    [
        lambda model: pa.why(model, shared=True),
        lambda model: pa.live_arrays(),
        lambda model: pa.sweep(dry_run=True, include_untracked=True),
    ],
)
def test_pyarrays_own_reads_are_not_the_programs(look):
    model = nn.Linear(2, 2)
    mx.eval(model)
    with ThreadPoolExecutor(1) as pool, pa.record():
        life, before = probe.life(kept := mx.array([1.0])), probe.counters()[:2]
        pool.submit(look, model).result()
        assert (life.used, probe.counters()[:2]) == (life.born, before) and kept.size


@pytest.mark.parametrize("first", ["import pyarray as pa; pa.scope", "pass"])
@pytest.mark.once
def test_a_greenlet_has_its_own_scopes_whenever_gevent_came_in(first):
    code = f"""
        {first}
        from gevent import monkey; monkey.patch_all()
        import gevent, gevent.event, mlx.core as mx, pyarray as pa
        made, loaded = {{}}, gevent.event.Event()
        def request():
            with pa.scope(include_untracked=True):
                loaded.wait()
                made["ours"] = mx.ones(4)
        def loader():
            made["theirs"] = mx.ones(4)
            loaded.set()
        gevent.joinall([gevent.spawn(request), gevent.spawn(loader)], raise_error=True)
        print(made["ours"].valid, made["theirs"].sum().item())
        """
    assert run_code(code).stdout == "False 4.0\n"
