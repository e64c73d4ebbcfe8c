import gc
import operator
import os
import signal
import sys
import threading
import time
from contextlib import suppress

import mlx.core as mx
import pytest
import structlog
from conftest import MIB, active, has_data, on_thread, plain_megabyte, pyarray, run_code
from structlog.testing import capture_logs

import pyarray as pa
from pyarray._budget import guard

LEAK = """\
import sys, time, mlx.core as mx
print(sys.argv[1:])
def leak():
    history = []
    for _ in range(3000):
        history.append(mx.random.uniform(shape=(512, 512)))
        mx.eval(history[-1])
    print("finished")
"""


def leak(into):
    for _ in range(500):
        # Held before it has data, so that no memory goes with the error's traceback.
        into.append(mx.contiguous(mx.ones(MIB // 4)))
        mx.eval(into[-1])
        time.sleep(0.001)


def test_a_leak_is_stopped_with_its_holder_named_and_nothing_freed():
    history, before = [], (mx.get_memory_limit(), signal.getsignal(signal.SIGURG))
    with capture_logs() as logs, pytest.raises(MemoryError) as caught, pa.budget("16 MiB"):
        leak(history)
    error = caught.value
    assert isinstance(error, pa.MemoryBudgetError) and error.budget_bytes == 16 * MIB
    assert 14 <= len(history) < 200 and all(map(has_data, history))
    assert error.snapshot.holders[0].holder.endswith("history[*]")
    assert "history[*]" in str(error) and "history[*]" in logs[0]["holder"]
    assert logs[-1]["event"] == "pyarray.budget"
    assert (mx.get_memory_limit(), signal.getsignal(signal.SIGURG)) == before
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
        time.sleep(0.02)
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
            time.sleep(0.05)
        history.clear()
    assert sizes[0] < sizes[1]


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


def grow_while_the_guard_reports(history):
    def wait_for_growth(logger, level, event):
        start, deadline = len(history), time.monotonic() + 1
        while len(history) == start and time.monotonic() < deadline:
            time.sleep(0.001)
        raise structlog.DropEvent

    structlog.configure(processors=[wait_for_growth])
    leak(history)


def grow_twice_in_one_call_to_c(history):
    history += [mx.arange(4 * MIB), mx.arange(4 * MIB)]
    list(map(operator.call, [mx.eval, time.sleep, mx.eval], [history[0], 1, history[1]]))
    leak(history)


@pytest.mark.parametrize("grow", [grow_while_the_guard_reports, grow_twice_in_one_call_to_c])
def test_growth_before_a_thread_gets_its_error_does_not_interrupt_its_handler(grow):
    history, events = [], []

    def work():
        try:
            with pa.budget("8 MiB"):
                try:
                    grow(history)
                except pa.MemoryBudgetError:
                    for _ in range(100):
                        time.sleep(0.01)
                    events.append("cleaned up")
        except pa.MemoryBudgetError:
            events.append("interrupted")

    on_thread(work)
    assert events == ["cleaned up"]


def test_a_thread_started_in_the_block_is_stopped_too():
    history, stopped = [], threading.Event()

    def work():
        with pytest.raises(pa.MemoryBudgetError):
            leak(history)
        stopped.set()

    with pytest.raises(pa.MemoryBudgetError), pa.budget("8 MiB"):
        threading.Thread(target=work).start()
        time.sleep(30)
    assert stopped.wait(10) and len(history) < 400


def test_other_threads_get_few_turns_during_the_snapshot_and_the_usual_ones_after(monkeypatch):
    during, before, take = [], sys.getswitchinterval(), guard.take
    monkeypatch.setattr(guard, "take", lambda: during.append(sys.getswitchinterval()) or take())
    with pytest.raises(pa.MemoryBudgetError), pa.budget("8 MiB"):
        leak([])
    assert during[0] == pytest.approx(0.1) and sys.getswitchinterval() == before


@pytest.mark.parametrize("size", [0, -1, "lots", True])
def test_a_bad_size_is_refused(size):
    with pytest.raises(ValueError, match=r"GiB|MiB"):
        pa.budget(size)


@pytest.mark.once
def test_it_warns_as_pending_graphs_near_metals_cap_on_buffers():
    result = run_code(
        """
        import os, time, mlx.core as mx, pyarray as pa
        total = sum(range(345_000), mx.array(0))  # The warning is due at 349,300.
        with pa.budget("1 GiB"):
            os.write(2, b"not yet ")
            for _ in range(2):
                total = sum(range(10_000), total)
                time.sleep(0.2)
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
