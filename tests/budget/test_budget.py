import gc
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import mlx.core as mx
import numpy as np
import pytest
from structlog.testing import capture_logs
from support.backend import ON_CUDA, ON_GPU
from support.memory import MIB, about, active, has_data, plain_megabyte, ready
from support.processes import pyarray, run_code
from support.threads import on_thread

import pyarray as pa

LEAK = """\
import sys, mlx.core as mx
print(sys.argv[1:])
def leak():
    history = []
    for _ in range(3000):
        history.append(mx.random.uniform(shape=(512, 512)))
        mx.eval(history[-1])
    print("finished")
"""


def leak(into, times=500):
    for _ in range(times):
        # Held before it has data, so that no memory goes with the error's traceback.
        into.append(mx.contiguous(mx.ones(MIB // 4)))
        mx.eval(into[-1])


def spike(megabytes):
    """It needs that much, and leaves a scalar."""
    return mx.exp(mx.arange(megabytes * MIB // 4, dtype=mx.float32) * -1).sum()


def test_a_leak_is_stopped_with_its_holder_named_and_nothing_freed():
    history, before = [], mx.get_memory_limit()
    with capture_logs() as logs, pytest.raises(MemoryError) as caught, pa.budget("16 MiB"):
        leak(history)
    error = caught.value
    assert isinstance(error, pa.MemoryBudgetError) and error.budget_bytes == 16 * MIB
    assert 15 <= len(history) <= 17 and all(map(has_data, history))
    assert error.snapshot.holders[0].holder.endswith("history[*]")
    assert "history[*]" in str(error) and "history[*]" in logs[0]["holder"]
    assert logs[-1]["event"] == "pyarray.budget"
    assert mx.get_memory_limit() == before
    history.clear()
    assert active() < 2 * MIB


def test_a_handled_error_keeps_nothing_alive():
    before = active()
    gc.disable()
    try:
        with suppress(pa.MemoryBudgetError), pa.budget("8 MiB"):
            leak([])
        assert active() - before < MIB
    finally:
        gc.enable()


def test_the_cache_and_garbage_go_before_anything_is_raised():
    gc.disable()
    try:
        with pa.budget(active() + 8 * MIB):
            for size in range(100):
                mx.eval(mx.zeros(300_000 + 9_000 * size) + 1)
                cycle = [plain_megabyte()]
                cycle.append(cycle)
    finally:
        gc.enable()
    assert active() + mx.get_cache_memory() <= 8.1 * MIB


def test_it_checks_on_entry_and_exit_and_uses_the_configured_budget():
    kept = [plain_megabyte(), plain_megabyte()]
    with pytest.raises(pa.MemoryBudgetError), pa.budget("1 MiB"):
        pytest.fail("The block ran.")
    with pa.configure(device_memory="5 MiB", memory_fill_ratio=0.5):
        kept.append(plain_megabyte())  # Configuring arms nothing.
        kept.pop()
        with pytest.raises(pa.MemoryBudgetError, match=r"budget of 2\.5 MiB"), pa.budget():
            kept.append(plain_megabyte())


def test_a_handler_has_time_to_clean_up_and_more_growth_raises_again():
    history, sizes = [], []
    with pa.budget("8 MiB"):
        for _ in range(2):
            with pytest.raises(pa.MemoryBudgetError) as caught:
                leak(history)
            sizes.append(caught.value.snapshot.totals.active_bytes)
            assert history[0].sum().item() == MIB // 4
        history.clear()
    assert sizes[0] < sizes[1]


def test_a_server_that_keeps_what_it_serves_does_not_creep_past_the_budget():
    kept = []
    with pa.budget(active() + 40 * MIB + MIB // 2), capture_logs():
        for _ in range(50):
            with suppress(pa.MemoryBudgetError):
                kept.append(plain_megabyte())
    assert len(kept) == 43  # What the first error found, and 5% for its handler.


def test_a_budget_on_another_thread_raises_there():
    caught = []

    def work():
        try:
            with pa.budget("8 MiB"):
                leak([])
        except pa.MemoryBudgetError as error:
            caught.append(error.snapshot.holders[0].holder)

    on_thread(work)
    assert caught == ["thread * -> leak() -> into[*]"]


def test_only_the_call_that_goes_over_fails_and_a_pool_goes_on():
    with pa.budget(active() + 8 * MIB), ThreadPoolExecutor(2) as pool:
        assert pool.submit(lambda: spike(1).item()).result() > 1
        assert isinstance(pool.submit(leak, []).exception(), pa.MemoryBudgetError)
        gc.collect()
        assert pool.submit(lambda: spike(1).item()).result() == spike(1).item()


def test_a_guard_starts_no_thread_and_handles_no_signal():
    code = """
        import signal, sys, pyarray as pa
        state = lambda: (len(sys._current_frames()), list(map(signal.getsignal, range(1, 32))))
        before = state()
        with pa.budget("1 GiB"):
            assert state() == before
            print("same")
        """
    assert run_code(code).stdout == "same\n"


@pytest.mark.parametrize(
    "call",
    [
        lambda: mx.array(np.ones(4 * MIB, np.float32)),
        lambda: mx.arange(9 * MIB // 8, dtype=mx.int64).tolist(),
        lambda: np.array(mx.arange(4 * MIB)),
        lambda: memoryview(mx.arange(4 * MIB)),
        lambda: mx.async_eval(mx.arange(4 * MIB)),
    ],
)
def test_each_way_to_allocate_raises_from_the_call(call):
    with pa.budget(active() + 8 * MIB), pytest.raises(pa.MemoryBudgetError):
        call()


def test_work_in_flight_on_another_stream_is_not_over_the_budget():
    stream = mx.new_stream(mx.default_device())
    with pa.budget(active() + 4 * MIB), capture_logs():
        with mx.stream(stream):
            total = spike(32)
        mx.async_eval(total)
        assert total.item() > 1


def test_on_pressure_is_told_what_is_needed_and_can_evict_with_mlx():
    cache, needs = [], []

    def evict(needed):
        needs.append(needed)
        assert cache.pop(0).sum().item() == MIB // 4

    with pa.budget(active() + 8 * MIB + MIB // 2, on_pressure=evict):
        leak(cache, times=20)
    assert len(cache) == 8 and needs[0] == needs[-1] == about(MIB // 2)


def test_it_raises_if_evicting_was_not_enough_and_a_callbacks_error_is_the_calls():
    needs = []
    with pytest.raises(pa.MemoryBudgetError), pa.budget("8 MiB", on_pressure=needs.append):
        leak([])
    assert len(needs) == 1
    with pytest.raises(ZeroDivisionError), pa.budget("8 MiB", on_pressure=lambda _: 1 / 0):
        leak([])
    with pytest.raises(TypeError, match="must be a function"):
        pa.budget("8 MiB", on_pressure=[])


@pytest.mark.parametrize("counter_was_higher", [False, True])
def test_a_peak_over_the_budget_is_logged_once(counter_was_higher):
    mx.reset_peak_memory()
    mx.eval(spike(64 if counter_was_higher else 1))
    with capture_logs() as logs, pa.budget(active() + 8 * MIB):
        for megabytes in (4, 40, 40):
            mx.eval(spike(megabytes))
            mx.synchronize()
    (event,) = logs
    assert event["event"] == "pyarray.peak" and "test_budget.py" in event["site"]
    assert event["peak_bytes"] - active() == pytest.approx(40 * MIB, rel=0.02)


@pytest.mark.parametrize("evaluate", [mx.eval, mx.async_eval, mx.array.item, np.array])
def test_strict_refuses_before_anything_is_allocated_and_the_program_goes_on(evaluate):
    with pa.budget(active() + 8 * MIB, strict=True), capture_logs() as logs:
        mx.reset_peak_memory()
        with pytest.raises(pa.MemoryBudgetError) as caught:
            evaluate(total := spike(40))
        assert mx.get_peak_memory() < active() + MIB
        assert spike(4).item() > 1
    problem, largest = str(caught.value).splitlines()[:2]
    assert "test_budget.py" in problem and "needs 40.0 MiB" in problem
    assert "40.0 MiB  Arange float32" in largest
    assert largest.endswith(f"test_budget.py:{spike.__code__.co_firstlineno + 2}")
    assert [event["event"] for event in logs].count("pyarray.budget") == 1
    assert total.item() > 1


def test_strict_evicts_for_an_evaluation_but_not_for_one_that_could_never_fit():
    limit, cache = active() + 8 * MIB, [plain_megabyte() for _ in range(6)]
    with pa.budget(limit, strict=True, on_pressure=lambda _: cache.clear()):
        with pytest.raises(pa.MemoryBudgetError):
            mx.eval(spike(40))
        assert len(cache) == 6
        assert spike(4).item() > 1 and not cache


@pytest.mark.xfail(
    ON_CUDA, reason="the model has Metal's command buffers, and a card's can be longer"
)
def test_memory_that_was_given_back_before_an_evaluation_is_no_part_of_its_peak():
    """Below an earlier peak, MLX's counter says nothing, and the peak is modelled."""
    ready(mx.arange(8 * MIB).max())
    limit, cache = active() + 5 * MIB, [plain_megabyte() for _ in range(4)]
    with capture_logs() as logs, pa.budget(limit, strict=True, on_pressure=lambda _: cache.clear()):
        mx.eval(mx.arange(MIB).max())
    assert not cache and not [event for event in logs if event["event"] == "pyarray.peak"]


def test_strict_slows_mlx_down_for_what_fits_only_so():
    x = plain_megabyte()
    total = sum(mx.exp(x * -i).sum() for i in range(60))
    room = (32 if ON_GPU else 8) * MIB  # A GPU holds one command buffer, and another for a moment.
    assert pa.estimate(total).bytes > room
    with pa.budget(limit := active() + room, strict=True):
        mx.reset_peak_memory()
        mx.eval(total)
        assert mx.get_peak_memory() <= limit == mx.get_memory_limit()


@pytest.mark.parametrize("size", [0, -1, "lots", True])
def test_a_bad_size_is_refused(size):
    with pytest.raises(ValueError, match=r"GiB|MiB"):
        pa.budget(size)


@pytest.mark.once
def test_it_warns_as_pending_graphs_near_metals_cap_on_buffers():
    result = run_code(
        """
        import os, mlx.core as mx, pyarray as pa
        total = sum(range(345_000), mx.array(0))  # The warning is due at 349,300.
        with pa.budget("1 GiB"):
            os.write(2, b"not yet ")
            for _ in range(2):
                total = sum(range(10_000), total)
        os._exit(0)
        """
    )
    assert result.stderr.startswith("not yet ") and result.stderr.count("pyarray.buffers") == 1
    assert "evaluate what is pending" in result.stderr


@pytest.mark.parametrize(
    ("options", "start"),
    [
        (["--budget", "32 MiB"], "leak()"),
        (["--budget"], "leak()"),
        (["--budget=32mib"], "import threading; threading.Thread(target=leak).start()"),
    ],
)
def test_a_leaking_script_under_run_stops_with_its_holder_named(tmp_path, options, start):
    (tmp_path / "job.py").write_text(LEAK + start)
    env = os.environ | {"PYARRAY_DEVICE_MEMORY": "64 MiB", "PYARRAY_MEMORY_FILL_RATIO": "0.5"}
    result = pyarray("run", *options, "job.py", "--budget", "-x", cwd=tmp_path, env=env)
    assert (result.returncode, result.stdout) == (1, "['--budget', '-x']\n")
    error = result.stderr.partition("MemoryBudgetError: ")[2]
    assert "over the budget of 32.0 MiB" in error
    assert "leak() -> history[*]" in error.splitlines()[1]
    assert "held_exception" not in error and "MemoryBudgetError" not in error
    assert "launch()" not in error and "held by  " in error


def test_run_reports_a_peak_over_its_budget_and_strict_refuses_it(tmp_path):
    (tmp_path / "job.py").write_text("import mlx.core as mx\nprint(mx.arange(10 << 20).max())")
    lenient = pyarray("run", "--budget", "8 MiB", "job.py", cwd=tmp_path)
    assert lenient.returncode == 0 and "40.0 MiB was over the budget of 8.0 MiB" in lenient.stderr
    strict = pyarray("run", "--budget", "8 MiB", "--strict", "job.py", cwd=tmp_path)
    assert (strict.returncode, strict.stdout) == (1, "")
    assert "The evaluation at job.py:2 needs 40.0 MiB" in strict.stderr
