import re
import resource
import weakref
from pathlib import Path

import mlx.core as mx
import numpy as np
import onnx
import pytest
from support.memory import MIB, about, active, megabyte
from support.processes import NO_BYTECODE, ROOT, python, run_code

import pyarray as pa
from pyarray.onnx import GraphWriter

onnxruntime = pytest.importorskip("onnxruntime", reason="it has no wheel for this Python")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda: {file.name: file.read_bytes() for file in tmp_path.iterdir()}


def run(**inputs):
    session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    return session.run(None, inputs)


def linear(graph, w):
    x = graph.input("x", mx.float32, ("batch", w.shape[0]))
    y = graph.node("MatMul", [x, graph.weight("w", w)])
    graph.output("y", y, mx.float32, ("batch", w.shape[1]))


@pytest.mark.parametrize("inline", [False, True])
def test_a_graph_computes_what_mlx_does(folder, inline):
    w, x = mx.random.normal((3, 5)), mx.random.normal((7, 3))
    for each in (not inline, inline):
        with GraphWriter("model.onnx", inline=each) as graph:
            linear(graph, w)
    assert run(x=np.array(x))[0] == pytest.approx(np.array(x @ w), abs=1e-5)
    assert set(folder()) == ({"model.onnx"} if inline else {"model.onnx", "model.onnx.data"})
    assert onnx.load("model.onnx").opset_import[0].version == 17


def test_attributes_constants_many_results_and_optional_inputs():
    with GraphWriter("model.onnx") as graph:
        x = graph.input("/Split_0", "float32", (2, 4))
        left, right = graph.node("Split", [x, graph.constant([1, 3])], outputs=2, axis=1)
        left = graph.node("LeakyRelu", [left], alpha=2)
        right = graph.node("Clip", [right, None, graph.constant(1.5)])
        right = graph.node(
            "Einsum", [graph.node("Transpose", [right], perm=(1, 0))], equation="ij->j"
        )
        graph.output("left", graph.node("Cast", [left], to=mx.int8), mx.int8, (2, 1))
        graph.output("right", right, mx.float32, [None])
        graph.output("again", right, mx.float32, [None])
    left, right, again = run(**{x: np.array([[-3, 1, 2, 3], [4, 0, 0, 9]], np.float32)})
    assert (left.tolist(), right.tolist(), again.tolist()) == ([[-6], [4]], [4, 1.5], [4, 1.5])


@pytest.mark.parametrize("inline", [False, True])
@pytest.mark.parametrize(
    "dtype",
    ["float32", "float16", "bfloat16", "float64", "int8", "uint16", "int32", "int64", "bool_"],
)
def test_every_dtype_and_stride_is_written_exactly_and_aligned(dtype, inline):
    with mx.stream(mx.cpu):
        base = mx.arange(24).reshape(4, 6).astype(getattr(mx, dtype))
        weights = [
            base,
            base.T,
            base[::-1, 1::2],
            mx.broadcast_to(base[0], (3, 6)),
            base[1, 1],
            base[:0],
        ]
        expected = [w.astype(mx.float32).tolist() for w in weights]
    with GraphWriter("model.onnx", inline=inline) as graph:
        for i, w in enumerate(weights):
            graph.output(f"y{i}", graph.weight(f"w{i}", w), w.dtype, w.shape)
    tensors = onnx.load("model.onnx").graph.initializer
    assert [onnx.numpy_helper.to_array(t).astype("f").tolist() for t in tensors] == expected
    stored = onnx.load("model.onnx", load_external_data=False).graph.initializer
    offsets = [int(e.value) for t in stored for e in t.external_data if e.key == "offset"]
    assert offsets == ([] if inline else [0, 4096, 8192, 12288, 16384])


def test_a_weight_is_freed_only_when_asked_and_never_kept():
    kept, freed, pinned, dropped = (megabyte() for _ in range(4))
    pa.pin(pinned)
    alive, before = weakref.ref(dropped), active()
    with GraphWriter("model.onnx") as graph:
        graph.output("y", graph.weight("kept", kept), mx.float32, kept.shape)
        graph.weight("freed", freed, free=True)
        graph.weight("dropped", dropped)
        del dropped
        with pytest.raises(pa.PinError):
            graph.weight("pinned", pinned, free=True)
        with pytest.raises(pa.FreedArrayError):
            graph.weight("again", freed)
        assert before - active() == about(2 * MIB) and alive() is None
    assert (kept.valid, freed.valid, pinned.valid) == (True, False, True)


@pytest.mark.parametrize("count", [4, 40])
def test_the_peak_is_at_most_twice_the_largest_weight_however_many_there_are(count):
    saved = {f"w{i}": np.full((512, 512 - i), i, np.float32) for i in range(count)}
    mx.save_safetensors("weights.safetensors", {k: mx.array(v) for k, v in saved.items()})
    weights, before = mx.load("weights.safetensors"), active()
    mx.reset_peak_memory()
    with GraphWriter("model.onnx") as graph:
        for name in weights:
            graph.weight(name, weights[name], free=True)
        graph.output("y", "w3", mx.float32, (512, 509))
    assert mx.get_peak_memory() - before == about(MIB)
    assert np.array_equal(run()[0], saved["w3"])


MISTAKES = {
    "'w' is already": lambda g: g.weight("w", mx.ones(1)),
    "'x' is already": lambda g: g.output("x", "w", mx.float32, (3, 5)),
    "input 'z' is not in the graph": lambda g: g.node("Add", ["x", "z"]),
    "of type array": lambda g: g.node("Add", ["x", mx.ones(1)]),
    "Did you mean 'MatMul'": lambda g: g.node("Matmul", ["x", "w"]),
    "no attribute 'axes'. It has: axis": lambda g: g.node("Softmax", ["x"], axes=1),
    "axis must be int": lambda g: g.node("Softmax", ["x"], axis="last"),
    "Relu cannot have 2": lambda g: g.node("Relu", ["x"], outputs=2),
    "shape of 'z'": lambda g: g.input("z", mx.float32, (-1, 3)),
    "not valid": lambda g: g.node("MatMul", ["w", "w"]),
    "limit of 2 GB": lambda g: g.constant(mx.zeros((1 << 15, 1 << 14))),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_and_leaves_the_earlier_export_whole(folder, message):
    with GraphWriter("model.onnx") as graph:
        linear(graph, mx.ones((3, 5)))
    earlier = folder()
    with pytest.raises(pa.PyArrayError, match=message), GraphWriter("model.onnx") as graph:
        linear(graph, mx.zeros((3, 5)))
        MISTAKES[message](graph)
    assert folder() == earlier


def test_inline_weights_past_the_limit_are_refused_before_they_are_evaluated(folder):
    before = active()
    with pytest.raises(ValueError, match="2 GB"), GraphWriter("model.onnx", inline=True) as graph:
        graph.weight("w", mx.random.normal((1 << 15, 1 << 14)), free=True)
    assert (folder(), active()) == ({}, about(before))
    with pytest.raises(ValueError, match="not open"):
        graph.weight("w", mx.ones(1))


def test_a_full_disk_leaves_the_earlier_export_whole(folder):
    with GraphWriter("model.onnx") as graph:
        linear(graph, mx.ones((3, 5)))
    earlier, limits = folder(), resource.getrlimit(resource.RLIMIT_FSIZE)
    code = f"""
        import resource, signal, mlx.core as mx, pyarray.onnx
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, {limits[1]}))
        try:
            with pyarray.onnx.GraphWriter("model.onnx") as graph:
                graph.output("y", graph.weight("w", mx.ones(9000)), mx.float32, [9000])
        except OSError as error:
            print(error.strerror)
        """
    assert run_code(code, NO_BYTECODE).stdout == "File too large\n"
    assert folder() == earlier


def test_a_failure_between_the_two_files_puts_both_back(folder):
    with GraphWriter("model.onnx", inline=True) as graph:
        linear(graph, mx.ones((3, 5)))
    earlier = Path("model.onnx").read_bytes()
    Path("model.onnx.data/in the way").mkdir(parents=True)
    with pytest.raises(OSError, match="data"), GraphWriter("model.onnx") as graph:
        linear(graph, mx.zeros((3, 5)))
    assert Path("model.onnx").read_bytes() == earlier
    assert len(list(Path().iterdir())) == 2


def test_without_the_extra_the_error_says_what_to_install():
    code = "import sys; sys.modules['onnx'] = None; import pyarray.onnx as o; o.GraphWriter('m')"
    assert 'pip install ".[onnx]"' in python("-c", code).stderr.splitlines()[-1]


@pytest.mark.model
def test_minilm_agrees_with_an_independent_export():
    result = python(ROOT / "examples" / "export_minilm.py")
    assert result.returncode == 0, result.stderr
    lengths, errors = zip(
        *re.findall(r"(\d+) tokens differ by at most (\S+)", result.stdout), strict=True
    )
    assert len(set(lengths)) == 4 and all(float(error) <= 1e-4 for error in errors)
    assert "Wrote 86.2 MiB with a peak of 44.7 MiB" in result.stdout
