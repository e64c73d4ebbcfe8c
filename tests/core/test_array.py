import copy
import operator
import os
import pickle
import re
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from support.memory import MIB, about, active, dlpack_view, fresh, megabyte
from support.processes import NO_BYTECODE, ROOT, python, run_code

import pyarray as pa

BINARY = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift eq ne lt le gt ge"


def same(ours, theirs):
    return (
        type(ours) is pa.Array and ours.dtype == theirs.dtype and ours.tolist() == theirs.tolist()
    )


@pytest.mark.parametrize("name", BINARY.split())
def test_operators_match_mlx_and_are_tracked_from_either_side(name):
    op = getattr(operator, name)
    a, b = mx.array([7, 2, 3]), mx.array([1, 2, 4])
    assert same(op(pa.Array(a), pa.Array(b)), op(a, b))
    assert same(op(a, pa.Array(b)), op(a, b))
    assert same(op(pa.Array(a), 2), op(a, 2))


def test_every_other_kind_of_result_is_tracked():
    raw = mx.arange(4.0).reshape(2, 2)
    uses = [
        lambda a: raw @ a,
        lambda a: 2 - a,
        lambda a: -a,
        lambda a: a.T,
        lambda a: a[0, ::-1],
        lambda a: a.sum(axis=0),
        lambda a: a.split(2)[1],
        lambda a: next(iter(a)),
        lambda a: a.at[0].add(1),
        copy.copy,
        copy.deepcopy,
        lambda a: pickle.loads(pickle.dumps(a)),
    ]
    results = [use(pa.Array(raw)) for use in uses]
    assert all(same(result, use(raw)) for result, use in zip(results, uses, strict=True))
    pa.sweep()
    assert not any(result.valid for result in results)


def test_updates_in_place_keep_identity_and_name():
    a = before = pa.Array([1, 2], name="a")
    a += 1
    a[0] = 9
    assert (a is before, a.name, a.tolist()) == (True, "a", [9, 3])


def test_it_prints_and_hashes_as_mlx_does():
    a, raw = pa.Array(1.5), mx.array(1.5)
    assert (repr(a), str(a), f"{a}", f"{a:.2f}") == (repr(raw), str(raw), f"{raw}", "1.50")
    assert {a: 1}[a] == 1


def test_transforms_layers_and_optimizers_accept_it():
    x = pa.Array([1.0, 2.0])

    def square(v):
        return (v * v).sum()

    assert mx.grad(square)(x).tolist() == [2, 4]
    assert mx.grad(mx.checkpoint(square))(x).tolist() == [2, 4]
    assert mx.grad(lambda v: pa.Array([v[0], v[1] * 3]).sum())(x).tolist() == [1, 3]
    assert mx.compile(square)(x).item() == 5
    assert mx.vmap(lambda v: v * x)(x).tolist() == [[1, 2], [2, 4]]
    assert mx.vjp(square, [x], [pa.Array(1.0)])[1][0].tolist() == [2, 4]
    assert mx.jvp(square, [x], [x])[1][0].item() == 10
    model = pa.track(nn.Linear(2, 1))
    before = model(x).item()
    optim.SGD(0.1).update(model, nn.value_and_grad(model, lambda: model(x).sum())()[1])
    assert model(x).item() == pytest.approx(before - 0.6, abs=1e-5)


def test_numpy_dlpack_and_safetensors_accept_it(tmp_path):
    a = pa.Array([1.0, 2.0])
    mx.save_safetensors(tmp_path / "a.safetensors", {"a": a})
    loaded = mx.load(tmp_path / "a.safetensors")["a"]
    assert np.array(a).tolist() == dlpack_view(a).tolist() == loaded.tolist() == [1, 2]


def test_pickling_keeps_name_and_dtype_and_uses_only_public_names():
    data = pickle.dumps(pa.Array([1.5], "bfloat16", name="w"))
    back = pickle.loads(data)
    assert (back.name, back.dtype, back.tolist()) == ("w", mx.bfloat16, [1.5])
    assert b"_arrays" not in data


def test_a_subclass_is_made_freed_and_revived_as_itself():
    class Weight(pa.Array):
        pass

    w = Weight([0.1], mx.float64)
    assert w.tolist() == [0.1]
    pa.sweep()
    assert not w.valid
    w.set([2.0])
    assert (type(w), w.tolist()) == (Weight, [2.0])


def test_set_keeps_identity_name_and_pins_and_returns_the_old_buffer():
    a, new = megabyte(name="a"), megabyte(2.0)
    earlier = a[:1] + 1
    mx.eval(earlier)
    pa.pin(a)
    before = active()
    a.set(new)
    assert before - active() == about(MIB)
    assert (a.name, a.pins, a[0].item(), earlier.item()) == ("a", 1, 2.0, 2.0)


@pytest.mark.parametrize("shape", [(), (0,), (1, 1, 2), (2, 3)])
def test_set_revives_declared_and_freed_arrays(shape):
    a = pa.declare(shape, "int8", name="a")
    assert (a.valid, a.shape, a.dtype) == (False, shape, mx.int8)
    with pytest.raises(pa.FreedArrayError, match=r"declared at test_array.py:\d+ and has no data"):
        a + 1
    for value in (1, 2):
        a.set(np.full(shape, value, np.int8))
        assert (a.valid, a.tolist()) == (True, np.full(shape, value).tolist())
        pa.sweep()
        assert not a.valid


def test_declare_takes_no_memory():
    before = active()
    a = pa.declare((1024, 1024), mx.float32)
    assert (active() - before, a.nbytes) == (about(0), 4 * MIB)


@pytest.mark.parametrize(
    "other", [lambda: mx.zeros(3), lambda: mx.zeros(2, mx.int32), np.zeros(2), 1.0]
)
def test_set_refuses_another_shape_or_dtype(other):
    a = pa.Array([1.0, 2.0])
    with pytest.raises(ValueError, match=r"must stay float32 of shape \(2,\).*pin the holder"):
        a.set(fresh(other))
    assert a.tolist() == [1, 2]


def test_a_clone_shares_data_and_name_but_not_pins_or_fate():
    a = megabyte(name="a")
    pa.pin(a)
    before = active()
    clone = a.clone()
    assert (clone.name, clone.pins, active() - before) == ("a", 0, 0)
    pa.free(clone)
    assert a[0].item() == 1


@pytest.mark.parametrize("dtype", ["bool", "int64", "float64", "bfloat16", "complex64"])
@pytest.mark.parametrize("values", [1, [], [[1, 0, 1], [0, 0, 1]]])
def test_save_writes_npy_at_exactly_the_path(tmp_path, dtype, values):
    with mx.stream(mx.cpu):
        a = pa.Array(values, dtype).T
        a.save(tmp_path / "weights")
        back = mx.load(tmp_path / "weights", format="npy")
        assert (back.dtype, back.tolist()) == (a.dtype, a.tolist())
    assert os.listdir(tmp_path) == ["weights"]


def test_a_failed_save_raises_and_leaves_the_earlier_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing/a\.npy"):
        pa.Array([1]).save(tmp_path / "missing" / "a.npy")
    pa.Array([1]).save(tmp_path / "a.npy")
    result = run_code(
        """
        import resource, pyarray as pa
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        try:
            pa.from_values(range(100_000)).save("a.npy")
        except OSError as error:
            print(error)
        """,
        NO_BYTECODE,
        cwd=tmp_path,
    )
    assert "a.npy" in result.stdout
    assert (os.listdir(tmp_path), np.load(tmp_path / "a.npy").tolist()) == (["a.npy"], [1])


def test_track_adopts_in_place_and_names_by_path():
    class Cache:
        __slots__ = ("keys",)

    model = nn.Sequential(nn.Linear(2, 2, bias=False))
    cache = Cache()
    cache.keys = {"a": (mx.zeros(1),)}
    weight = model.layers[0].weight
    assert pa.track(model, "model") is model
    assert model.layers[0].weight is weight
    assert (type(weight), weight.name) == (pa.Array, "model.layers.0.weight")
    assert pa.track(cache).keys["a"][0].name == "keys.a.0"


def test_a_tracked_holder_is_followed_but_not_kept_alive():
    model = pa.track(nn.Linear(512, 512, bias=False), "model")
    model.weight = mx.contiguous(mx.ones((512, 512)))
    mx.eval(model)
    assert pa.live_arrays()[0].name == "model.weight"
    model.weight = model.weight * mx.array(2.0)
    model.weight = mx.exp(model.weight)
    assert [record.name for record in pa.sweep(dry_run=True).freed] == ["model.weight"]
    before = active()
    del model
    assert before - active() == about(MIB)


@pytest.mark.once
def test_type_checkers_see_array_and_core(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "user.py").write_text(
        "import pyarray as pa, pyarray.core as mx\n"
        "from pyarray.core.linalg import norm\n"
        "a = pa.Array([1.0])\n"
        "reveal_type((2 * a + 1)[0].T.reshape(1).sum(axis=0))\n"
        "x: mx.array = norm(mx.exp(a) + mx.random.normal((1,)))\n"
        "mx.exp(a, axis=1)\n"
    )
    lines = python("-m", "mypy", tmp_path / "user.py", cwd=ROOT).stdout.splitlines()
    assert re.search(r':4: note: Revealed type is "pyarray.*\.Array"', lines[0])
    assert [line.split(":")[1] for line in lines if ": error:" in line] == ["6"]


def test_the_stub_covers_every_method_that_returns_an_array():
    theirs = (Path(mx.__file__).parent / "core" / "__init__.pyi").read_text()
    body = re.search(r"\nclass array:\n(.*?)\n\S", theirs, re.DOTALL)[1]
    methods = set(re.findall(r"def (\w+)\(.*-> array:", body)) - {"__div__", "__rdiv__"}
    ours = (ROOT / "pyarray/_arrays/signatures.pyi").read_text()
    assert len(methods) > 50
    assert not methods - set(re.findall(r"\w+", ours))
