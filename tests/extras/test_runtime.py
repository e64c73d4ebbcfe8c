import asyncio
import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from support.memory import MIB, about, active, megabyte, plain_megabyte
from support.processes import run_code

import pyarray as pa
from pyarray._runtime.onnx_model import OnnxModel
from pyarray.onnx import GraphWriter
from pyarray.runtime import Runtime

onnxruntime = pytest.importorskip("onnxruntime", reason="it has no wheel for this Python")


@pytest.fixture
def runtime():
    with Runtime() as runtime:
        yield runtime


def add(x, y):
    return {"sum": x + y, "half": (x / 2).astype(mx.bfloat16)}


@pytest.fixture
def onnx_file(tmp_path):
    with GraphWriter(path := tmp_path / "add.onnx") as graph:
        x, y = (graph.input(name, mx.float32, ["n"]) for name in "xy")
        half = graph.node("Div", [x, graph.weight("two", mx.array([2.0]))])
        graph.output("sum", graph.node("Add", [x, y]), mx.float32, ["n"])
        graph.output("half", graph.node("Cast", [half], to=mx.bfloat16), mx.bfloat16, ["n"])
    return path


@pytest.fixture(params=["mlx", "compiled", "onnx"])
def session(request, runtime, onnx_file):
    model = onnx_file if request.param == "onnx" else add
    return runtime.load("add", model, compile=request.param == "compiled")


@pytest.fixture
def gated():
    """A model that waits at a gate."""
    entered, gate = threading.Event(), threading.Event()

    def model(x, y=0):
        entered.set()
        assert gate.wait(30)
        return x + y

    model.entered, model.gate = entered, gate
    yield model
    gate.set()


def test_a_run_gives_numpy_arrays_that_own_their_data(session):
    result = session.run({"x": mx.arange(3.0) + 1, "y": [1.0, 1.0, 1.0]}, tag="first")
    assert {k: v.tolist() for k, v in result.outputs.items()} == {
        "sum": [2, 3, 4],
        "half": [0.5, 1, 1.5],
    }
    assert all(v.dtype == np.float32 and v.flags.owndata for v in result.outputs.values())
    assert 0 < result.timings.inference + result.timings.readback <= result.timings.total
    assert (session.input_names, session.output_names, result.tag) == (
        ("x", "y"),
        ("sum", "half"),
        "first",
    )
    assert session.load_seconds > 0 and session.provider.lower()[:3] in ("cpu", "gpu", "cor")
    assert list(session.run({"x": [1.0], "y": [1.0]}, outputs=["half"]).outputs) == ["half"]


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ({"x": [1.0], "y": [1.0]}, {"retained": "k"}, "'y' is both given and retained"),
        ({"x": [1.0]}, {"retained": "other"}, "no retained key 'other'. There are: 'k'"),
        ({"x": [1.0], "z": [1.0]}, {}, "no input 'z'. There are: 'x', 'y'"),
        ({"x": [1.0]}, {}, "'y' is missing"),
        ({"x": [1.0]}, {"retained": "k", "outputs": ["total"]}, "no output 'total'"),
        ([1.0], {}, "a dict by name"),
    ],
)
def test_a_mistake_is_named_and_blocks_no_later_run(session, inputs, options, message):
    session.retain("k", {"y": [2.0]})
    with pytest.raises(pa.PyArrayError, match=message):
        session.run(inputs, **options)
    assert session.run({"x": [1.0]}, "k").outputs["sum"] == [3]


def test_a_name_is_loaded_once(runtime, onnx_file):
    model = nn.Linear(2, 2)
    assert runtime.load("a", model) is runtime.load("a", model)
    assert runtime.load("b", onnx_file) is runtime.load("b", str(onnx_file))
    assert runtime.load("c", model.__call__) is runtime.load("c", model.__call__)
    with pytest.raises(ValueError, match="Another model is loaded as 'a'"):
        runtime.load("a", nn.Linear(2, 2))
    assert (runtime.dispose("a"), runtime.dispose("a")) == (True, False)


def test_providers_are_tried_in_order_and_each_failure_is_given(runtime, onnx_file):
    assert runtime.load("a", add, ["tpu", "CPU"]).provider == "cpu"
    assert runtime.load("b", onnx_file, ["Abacus", "cpu"]).provider == "CPUExecutionProvider"
    onnx_file.with_suffix(".onnx.data").unlink()
    with pytest.raises(
        pa.PyArrayError, match=r"(?s)Abacus: .* has only .*\n  CPU: .*add\.onnx\.data"
    ):
        runtime.load("c", onnx_file, ["Abacus", "CPU"])
    with pytest.raises(FileNotFoundError):
        runtime.load("c", "nowhere.onnx")


def test_the_configuration_and_options_reach_onnx_runtime(runtime, onnx_file):
    def options_of(name, **options):
        return runtime.load(name, onnx_file, **options)._model[0].session.get_session_options()

    with pa.configure(cpu_threads=3, optimization="debug"):
        options = options_of("a", logid="mine", **{"session.intra_op.allow_spinning": 0})
    assert (options.intra_op_num_threads, options.logid) == (3, "mine")
    assert options.graph_optimization_level == onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    with pa.configure(parallel_fallback=False, optimization="size"):
        options = options_of("b")
    assert (options.intra_op_num_threads, options.enable_cpu_mem_arena) == (1, False)
    with pytest.raises(ValueError, match="no ONNX Runtime option 'threads'"):
        options_of("c", threads=2)


@pytest.mark.parametrize(
    ("compile", "cache", "traces"), [(False, True, 3), (True, True, 0), (True, False, 3)]
)
def test_traces_are_kept_as_configured(runtime, compile, cache, traces):
    calls = []
    with pa.configure(compile_cache=cache):
        session = runtime.load("m", lambda x: calls.append(1) or x[::-1], compile=compile)
    for _ in range(2):
        session.run({"x": [1, 2]})
    calls.clear()
    for _ in range(3):
        assert session.run({"x": [1, 2]}).outputs["output"].tolist() == [2, 1]
    assert len(calls) == traces


def test_onnx_inputs_take_the_declared_type_unless_a_value_would_change(runtime, tmp_path):
    with GraphWriter(tmp_path / "m.onnx") as graph:
        graph.output("y", graph.input("x", mx.int64, [1]), mx.int64, [1])
    session = runtime.load("m", tmp_path / "m.onnx")
    output = session.run({"x": mx.array([7])}).outputs["y"]
    assert output == [7] and output.flags.owndata
    with pytest.raises(ValueError, match=r"(?s)1\.5.*input 'x'"):
        session.run({"x": [1.5]})


@pytest.mark.parametrize("mode", ["auto", "prefer_gpu"])
def test_core_ml_is_tried_only_by_name(monkeypatch, mode):
    on_a_mac = [f"{name}ExecutionProvider" for name in ("CoreML", "Azure", "CPU")]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: on_a_mac)
    assert OnnxModel.providers(pa.Config(execution_mode=mode)) == ["CPUExecutionProvider"]


def test_lazy_weights_that_a_function_names_as_globals_are_evaluated_at_load():
    run_code(
        """
        import mlx.core as mx, pyarray.runtime
        w = mx.ones(2) + 1
        session = pyarray.runtime.Runtime().load("m", lambda x: x * w)
        assert session.run({"x": mx.ones(2) * 3}).outputs["output"].tolist() == [6, 6]
        """
    )


def test_a_swap_comes_after_the_queued_runs_and_frees_the_old_inputs(runtime, gated):
    session, before = runtime.load("m", gated), active()
    session.retain("k", {"y": plain_megabyte(1.0)})
    futures = [session.submit({"x": 0}, "k") for _ in range(2)]
    session.retain("k", {"y": plain_megabyte(2.0)})
    with pytest.raises(ValueError):
        session.retain("k", {"x": plain_megabyte(), "y": [[1], [2, 3]]})
    futures.append(session.submit({"x": 0}, "k"))
    gated.gate.set()
    assert [future.result().outputs["output"][0] for future in futures] == [1, 1, 2]
    assert active() - before == about(MIB)
    session.release("k")
    assert active() == about(before)


def test_what_the_caller_does_after_submit_changes_no_run(runtime, gated):
    session, y = runtime.load("m", gated), np.ones(1, np.float32)
    first = session.submit({"x": mx.ones(1)})
    assert gated.entered.wait(30)
    with pa.scope(include_untracked=True):
        second = session.submit({"x": (x := megabyte(2.0)), "y": y})
        x += 1
    y += 1
    gated.gate.set()
    assert (first.result().outputs["output"][0], second.result().outputs["output"][0]) == (1, 3)


def test_the_callers_arrays_and_the_models_state_are_never_freed(runtime):
    class Model:
        def __init__(self):
            self.weight, self.cache = megabyte(2.0), None

        def __call__(self, x):
            self.cache = x * self.weight if self.cache is None else self.cache
            x += 1
            return {"cache": self.cache, "x": x}

    model, x = Model(), megabyte(3.0)
    session = runtime.load("m", model)
    session.retain("k", {"x": x})
    for _ in range(2):
        outputs = session.run({}, "k").outputs
        assert (outputs["cache"][0], outputs["x"][0]) == (6, 4)
        pa.sweep(keep=x)
    runtime.dispose("m")
    assert (x[0].item(), model.cache[0].item(), model.weight[0].item()) == (3, 6, 2)


def test_a_failed_future_holds_no_array(runtime):
    def model(x):
        hidden = x * 2
        mx.eval(hidden)
        try:
            return hidden.nothing
        except AttributeError as error:
            raise KeyError(hidden) from error

    before = active()
    future = runtime.load("m", model).submit({"x": plain_megabyte()})
    assert isinstance(future.exception(), KeyError)
    assert "raise KeyError(hidden)" in future.exception().__notes__[0]
    assert active() == about(before)


def test_the_queue_is_bounded_and_a_cancelled_run_is_skipped(gated):
    with Runtime(max_queued=2) as runtime:
        session = runtime.load("m", gated)
        first, second = (session.submit({"x": [i]}) for i in range(2))
        with pytest.raises(RuntimeError, match="queue is full"):
            session.submit({"x": [2]}, timeout=0.01)
        assert second.cancel()
        gated.gate.set()
        assert [session.run({"x": [i]}).outputs["output"] for i in range(5)] == [*range(5)]
        assert first.done()


def test_a_future_can_be_awaited(session):
    async def main():
        return await asyncio.gather(
            *(session.submit({"x": [1.0 * i], "y": [1.0]}) for i in range(3))
        )

    assert [result.outputs["sum"][0] for result in asyncio.run(main())] == [1, 2, 3]


def test_status_and_telemetry_follow_each_step():
    seen, events = [], []
    with pa.configure(telemetry_sink=events.append), Runtime(seen.append) as runtime:
        runtime.load("m", lambda x: x).run({"x": [1]}, tag=7)
    states = "loading ready queued running reading complete disposing disposed"
    assert [status.state for status in seen] == states.split()
    assert [(s.progress, s.tag) for s in seen[2:6]] == [(0, 7), (0.1, 7), (0.9, 7), (1, 7)]
    assert [(event["event"], event["name"]) for event in events] == [("pyarray.run", "m")]


def test_a_callback_that_raises_or_would_deadlock_breaks_no_run(capsys):
    with Runtime(lambda status: status.state == "running" and runtime.close()) as runtime:
        assert runtime.load("m", lambda x: x).run({"x": [1]}).outputs["output"] == [1]
    assert "the worker would wait for itself" in capsys.readouterr().err


def test_disposing_during_a_run_loses_no_result_and_frees_the_model(request, gated):
    runtime = Runtime(lambda status: status.state == "disposing" and gated.gate.set())
    request.addfinalizer(runtime.close)
    before, weight = active(), plain_megabyte()
    session, alive = runtime.load("m", lambda x, w=weight: gated(x, w)), weakref.ref(weight)
    del weight
    futures = [session.submit({"x": i}) for i in range(3)]
    assert gated.entered.wait(30)
    assert runtime.dispose("m")
    assert [future.result(0).outputs["output"][0] for future in futures] == [1, 2, 3]
    assert alive() is None and active() == about(before)
    with pytest.raises(RuntimeError, match="was disposed"):
        session.run({"x": 1})


def test_ten_thousand_runs_leave_memory_and_threads_where_they_began():
    def model(x, bias, fail):
        mx.eval(hidden := x + bias)
        if fail:
            raise ValueError("one in ten")
        return hidden[:2]

    def client(number):
        futures = []
        for i in range(2500):
            if i % 100 == 0:
                session.retain(number, {"bias": np.full(4096, i // 100, np.float32)})
            inputs = {"x": np.full(4096, i, np.float32), "fail": i % 10 == 9}
            futures.append(session.submit(inputs, number))
        session.release(number)
        return futures

    python_threads, before = threading.active_count(), active()
    with Runtime() as runtime:
        session = runtime.load("m", model)
        session.run({"x": [1, 2], "bias": 1, "fail": False})
        tasks = set(os.listdir("/proc/self/task")) if os.path.exists("/proc") else None
        with ThreadPoolExecutor(4) as clients:
            done = list(clients.map(client, range(4)))
        for futures in done:
            values = [f.exception() is None and f.result().outputs["output"][0] for f in futures]
            assert values == [i % 10 != 9 and i + i // 100 for i in range(2500)]
        assert active() == before
        deadline = time.monotonic() + 30  # A joined thread takes a moment to leave the system.
        while tasks and not set(os.listdir("/proc/self/task")) <= tasks:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    assert threading.active_count() == python_threads
