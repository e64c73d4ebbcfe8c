"""Streams, devices and a GPU's allocator. Several of these can fail only where there is a GPU."""

from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from structlog.testing import capture_logs
from support.backend import ON_GPU
from support.memory import MIB, about, active, megabyte, plain_megabyte
from support.processes import run_code
from support.threads import blocked_thread

import pyarray as pa
from pyarray._probe import probe
from pyarray._records.array import is_oversized
from pyarray.runtime import Runtime

pytestmark = pytest.mark.native

on_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
CPU = mx.Device(mx.cpu)


@pytest.fixture(scope="module")
def side():
    return mx.new_stream(mx.default_device())


def start_work(x, stream):
    """A result whose temporaries take several MiB until the stream has run."""
    square = mx.reshape(x, (512, 512), stream=stream)
    product = square
    for _ in range(8):
        product = mx.matmul(product, square, stream=stream)
    total = mx.sum(product, stream=stream)
    del product
    mx.async_eval(total)
    return total


def test_totals_wait_for_every_stream(side):
    x, before = plain_megabyte(0.001), pa.snapshot().totals
    _total = start_work(x, side)
    after = pa.snapshot().totals
    assert after.active_bytes == about(before.active_bytes)
    assert after.unowned_bytes + after.in_flight_bytes == about(0)
    _total = start_work(x, side)
    with capture_logs() as logs:
        pa.log_arrays(limit=0)
    assert logs[0]["active_bytes"] == about(before.active_bytes)


def test_work_on_another_stream_is_not_over_budget(side):
    x = plain_megabyte(0.0)
    with pa.budget(active() + MIB // 2), capture_logs():
        assert start_work(x, side).item() == 0


def test_beside_a_busy_thread_nothing_is_called_unowned(tmp_path):
    _pending = plain_megabyte() + 1
    assert pa.snapshot().totals.unowned_bytes == about(MIB)
    with blocked_thread(), capture_logs() as logs:
        snapshot, freed = pa.snapshot(), pa.free(megabyte())
        pa.log_arrays(limit=0)
    for totals in (snapshot.totals, logs[0]):
        assert (totals["unowned_bytes"], totals["in_flight_bytes"]) == (0, about(MIB))
    assert "1.0 MiB perhaps in flight" in " ".join(repr(snapshot).split())
    assert freed.in_flight and "in flight" in repr(freed)
    snapshot.save(tmp_path / "saved.json")
    assert pa.load_snapshot(tmp_path / "saved.json") == snapshot


@pytest.mark.skipif(ON_GPU, reason="a forked child cannot use its parent's GPU")
def test_a_forked_child_waits_for_no_stream():
    run_code(
        """
        import os, mlx.core as mx, pyarray as pa
        mx.eval(x := pa.from_values([1.0, 2.0]) + 1)
        pa.free(pa.from_values([1.0]))
        if not os.fork():
            os._exit(len(pa.free(x).freed) + bool(pa.snapshot().totals) - 2)
        assert os.wait()[1] == 0
        """,
        timeout=120,
    )


@pytest.mark.parametrize("shape", [(), (1,), (1, 4), (4,)])
def test_float64_is_freed_set_and_compacted(shape):
    data = np.full(shape, 0.1)
    x = pa.Array(data, mx.float64)
    x.set(data * 2)
    assert np.array_equal(x, data * 2)
    pa.free(x)
    x.set(data)
    assert np.array_equal(x, data)
    view = mx.split(mx.array(np.arange(4096.0)[:, None], mx.float64), [1], stream=mx.cpu)[0]
    mx.eval(view)
    assert len(pa.compact(view).freed) == 1 and view.tolist() == [[0.0]]


@pytest.mark.parametrize("make", [np.array, lambda data: mx.array(data, mx.float64)])
def test_float64_runs_in_batches(make):
    data = np.arange(300) / 7
    result = pa.map_batches(lambda rows: mx.multiply(rows, 2, stream=mx.cpu), make(data))
    assert np.array_equal(result, data * 2)


def test_float64_is_evaluated_beside_work_for_the_default_device():
    state = {"lazy": mx.ones(2) * 3, "double": mx.full(2, 0.1, mx.float64, stream=mx.cpu)}
    pa.compact(state)
    assert mx.get_array_buffer_size(list(state.values())) > 0


@pytest.mark.parametrize("compile", [False, True])
def test_the_cpu_provider_is_the_default_device_of_no_other_thread(compile):
    usual, seen = mx.default_device(), []

    def on_another_thread():
        with ThreadPoolExecutor(1) as other:
            return other.submit(mx.default_device).result()

    def model(x):
        seen.append((mx.default_device(), on_another_thread()))
        return nn.relu(x[1:] * 2) + mx.grad(lambda v: (v * v).sum())(x)[1:]

    with Runtime() as runtime:
        session = runtime.load("m", model, providers=["cpu"], compile=compile)
        assert session.run({"x": np.array([0.1, 0.3])}).outputs["output"].tolist() == [0.3 * 4]
    assert seen == [(CPU, usual)] and mx.default_device() == usual


@on_gpu
def test_a_thread_with_its_own_device_can_choose_another_and_can_fail():
    def choose():
        with mx.stream(mx.gpu):
            inside = mx.default_device().type
        assert (inside, mx.default_device()) == (mx.gpu, CPU)
        mx.ones(2) + mx.ones(3)

    with pytest.raises(ValueError, match="broadcast"):
        probe.call_on(CPU, choose)
    assert mx.default_device().type == mx.gpu


@pytest.mark.parametrize("nbytes", [4, 1028, 16_384, 16_388, 20_000, 24_576, 40_000])
def test_compact_leaves_a_buffer_that_mlx_rounded_up_or_reused(nbytes):
    mx.eval([mx.arange(pages * 4096) for pages in (3, 4)])
    active()
    assert pa.compact(mx.arange(nbytes // 4)).freed == ()


def test_rounded_and_reused_buffers_are_no_oversized_views():
    kept = []

    def step():
        mx.eval(mx.arange(3 * 4096))
        active()
        kept.append(mx.arange(4100))
        mx.eval(kept)

    assert [finding.kind for finding in pa.find_leaks(step).findings] == ["growing_container"]
    assert not is_oversized(3 * 16_384, 16_400) and is_oversized(4 * 16_384, 16_400)


def test_the_process_figure_follows_memory_that_is_written():
    before = pa.snapshot().totals.process_bytes
    _written = np.ones(8 * MIB)
    assert pa.snapshot().totals.process_bytes - before == pytest.approx(64 * MIB, rel=0.2)
