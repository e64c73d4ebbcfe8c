import gc
import weakref

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from support.memory import MIB, about, active

import pyarray as pa


def wide(x):
    """Needs about 128 KiB for each row of 16 bytes."""
    spread = x[:, :, None] * mx.arange(4096)
    return (mx.sin(spread) + spread).max(axis=(1, 2))


def sizes_of(data, **settings):
    sizes = []
    with pa.configure(**settings):
        pa.map_batches(lambda x: sizes.append(len(x)) or x + 1, data)
    return sizes


@pytest.mark.parametrize("threads", [1, 4])
def test_a_job_ten_times_the_budget_finishes_under_it(threads):
    data, peaks = mx.random.normal((1500, 4)), []
    mx.reset_peak_memory()
    mx.eval(expected := wide(data))
    budget = mx.get_peak_memory() // 10
    settings = {"cpu_threads": threads, "min_batch_bytes": 64}
    with pa.configure(**settings), pa.budget(budget):
        result = pa.map_batches(wide, data, progress=lambda *_: peaks.append(mx.get_peak_memory()))
    assert mx.array_equal(result, expected)
    assert budget / 5 < max(peaks) <= budget and 10 < len(peaks) < 300


def test_the_budget_holds_for_a_deep_function_that_mlx_would_allocate_ahead_of():
    def deep(x):
        for _ in range(40):
            x = mx.concatenate([x[:, 1:], x[:, :1]], axis=1)
        return x[:, 0] * 1

    data, peaks = np.ones((20_000, 256), np.float32), []
    with pa.configure(device_memory="16 MiB", memory_fill_ratio=1):
        for _ in pa.iter_batches(deep, data):
            peaks.append(mx.get_peak_memory())
    assert max(peaks) <= 16 * MIB


def test_joining_needs_room_for_the_result_only_once():
    data, peaks = np.arange(6 * MIB // 4, dtype=np.int32).reshape(-1, 64), []
    with pa.configure(device_memory="10 MiB", memory_fill_ratio=1):
        result = pa.map_batches(
            mx.negative, data, progress=lambda *_: peaks.append(mx.get_peak_memory())
        )
        assert max(*peaks, mx.get_peak_memory()) <= 10 * MIB
        with pytest.raises(pa.MemoryBudgetError, match="iter_batches"):
            pa.map_batches(mx.negative, data)
    assert np.array_equal(result, -data)


def test_trees_and_memmaps_keep_their_structure_order_and_values(tmp_path):
    mapped = np.memmap(tmp_path / "data", np.float64, "w+", shape=(5000, 2))
    mapped[:] = np.random.default_rng(0).normal(size=mapped.shape)
    data, seen = {"x": mapped, "more": (mx.arange(5000), np.arange(5000) << 40)}, []
    result = pa.map_batches(
        lambda b: [b["x"], {"pairs": mx.repeat(b["more"][0], 2), "big": b["more"][1]}],
        data,
        progress=lambda done, rows: seen.append((done, rows)),
    )
    assert np.array_equal(result[0], mapped) and np.array_equal(result[1]["big"], data["more"][1])
    assert np.array_equal(result[1]["pairs"], np.arange(5000).repeat(2))
    assert seen == sorted(set(seen)) and seen[-1] == (5000, 5000)


@pytest.mark.parametrize("rows", [0, 1, 2])
def test_few_rows(rows):
    assert pa.map_batches(lambda x: x.sum(axis=1), mx.ones((rows, 3))).tolist() == [3] * rows


def test_the_iterator_is_lazy_and_each_batch_is_in_a_scope():
    leaked, before, limit = [], active(), mx.get_memory_limit()

    def fn(x):
        leaked.append(x * 2)
        mx.eval(leaked[-1])
        return x.sum(axis=1)

    batches = pa.iter_batches(fn, np.ones((4096, 1024), np.float32))
    assert next(batches).tolist() == [1024] and len(leaked) == 1
    assert mx.get_memory_limit() == limit
    assert sum(map(len, batches)) == 4095
    assert active() == about(before) and not any(array.valid for array in leaked)


def test_the_caller_may_sweep_between_batches():
    total = 0
    with pa.configure(cpu_threads=3):
        for result in pa.iter_batches(lambda x: x * 2, pa.track(mx.ones(50_000))):
            total += result.sum().item()
            pa.sweep()
    assert total == 100_000


def test_fn_may_sweep_without_losing_the_data_or_another_batchs_result():
    with pa.configure(cpu_threads=3):
        result = pa.map_batches(
            lambda x: (pa.sweep(keep=x), x * 2)[1], pa.track(mx.ones(50_000, mx.int32))
        )
    assert result.sum().item() == 100_000


def test_a_row_that_cannot_fit_says_so():
    with (
        pa.configure(device_memory=active() + 50_000, memory_fill_ratio=1),
        pytest.raises(pa.MemoryBudgetError, match=r"One row needs \d+\.\d KiB, but only"),
    ):
        pa.map_batches(wide, np.ones((10, 4), np.float32))


def test_weights_that_load_on_first_use_are_no_cost_of_a_row():
    model, sizes = nn.Linear(1024, 1024), []
    with pa.configure(device_memory="20 MiB", memory_fill_ratio=1):
        pa.map_batches(lambda x: sizes.append(len(x)) or model(x)[:, :1], np.ones((64, 1024), "f"))
    assert len(sizes) < 12


def test_batches_stay_within_their_bounds():
    data = np.ones((10_000, 256), np.float32)
    probe, *sizes, _ = sizes_of(data, min_batch_bytes="300 KiB", max_batch_bytes="600 KiB")
    assert (probe, min(sizes), max(sizes)) == (1, 300, 600)
    assert sizes_of(data)[1] < 300 and max(sizes_of(data)) > 600


@pytest.mark.parametrize(
    ("settings", "streams"),
    [({"cpu_threads": 3}, 3), ({"cpu_threads": 1}, 1), ({"parallel_fallback": False}, 1)],
)
def test_on_the_cpu_batches_run_on_streams_that_are_reused(settings, streams):
    seen = set()
    with pa.configure(execution_mode="prefer_cpu", **settings):
        for _ in range(3):
            pa.map_batches(lambda x: seen.add(str(mx.default_stream(mx.cpu))) or x, mx.ones(50_000))
    assert len(seen) == streams


@pytest.mark.parametrize(
    ("compile", "cache", "again"), [(False, True, True), (True, True, False), (True, False, True)]
)
def test_only_what_was_asked_for_is_compiled_and_its_traces_kept(compile, cache, again):
    class Model:
        calls = 0

        def step(self, x):
            self.calls += 1
            return x[:, ::-1]

    model, data = Model(), mx.ones((64, 256))
    with pa.configure(compile_cache=cache):
        pa.map_batches(model.step, data, compile)
        first = model.calls
        pa.map_batches(model.step, data, compile)
        assert model.calls == first * (1 + again)
        alive = weakref.ref(model)
        del model
        gc.collect()
        assert alive() is None


def test_kept_traces_follow_a_models_new_weights():
    model, data = nn.Linear(4, 1, bias=False), np.ones((3, 4), np.float32)
    for value in (1, 2):
        model.weight = mx.full((1, 4), float(value))
        assert pa.map_batches(model, data, compile=True).tolist() == [[4 * value]] * 3


@pytest.mark.parametrize(
    ("fn", "data", "message"),
    [
        (abs, {"a": np.ones(2), "b": np.ones(3)}, "'a' has 2, 'b' has 3"),
        (abs, [1, 2], "'0' is a int"),
        (abs, {}, "it is a dict"),
        (abs, np.array(1), "no axis"),
        (mx.sum, np.ones(9, np.float32), "what fn returns"),
        (lambda x: x.sum(keepdims=True), np.ones(9, np.float32), "use iter_batches"),
        (None, np.ones(9), "functions"),
    ],
)
def test_bad_input_is_named(fn, data, message):
    limit = mx.get_memory_limit()
    with pytest.raises(pa.PyArrayError, match=message):
        pa.map_batches(fn, data)
    assert mx.get_memory_limit() == limit
