import functools
import gc
import io
import os
import pickle
import re
import weakref
from collections import OrderedDict
from contextlib import nullcontext

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from support.memory import MIB, about, active, has_data, megabyte, plain_megabyte, ready
from support.processes import run_code

import pyarray as pa
import pyarray.core as core


def test_sweep_returns_memory_that_a_list_still_refers_to(kind):
    make, options = kind
    history = [make(), make()]
    before = active()
    result = pa.sweep(keep=history[1], **options)
    assert before - active() == result.released_bytes == about(MIB)
    assert [has_data(a) for a in history] == [False, True]
    assert [(r.dtype, r.shape) for r in result.freed if r.nbytes == MIB] == [
        ("float32", (MIB // 4,))
    ]


def test_plain_arrays_are_left_alone_by_default():
    a = plain_megabyte()
    assert not pa.sweep().freed
    assert has_data(a)


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_sweep_says_what_it_left_in_plain_arrays_without_a_scan(dry_run, monkeypatch):
    weight, kept, x = megabyte(), [plain_megabyte()], megabyte()
    with pa.pinned(weight, plain := [plain_megabyte()]):
        assert "left" not in repr(pa.sweep(keep=[kept, x]))
        hidden = ready(nn.relu(x * weight))
        with monkeypatch.context() as patch:
            patch.delattr(gc, "get_objects")
            result = pa.sweep(keep=kept, dry_run=dry_run)
        for text in (repr(result), result._repr_html_()):
            assert "1.0 MiB in plain MLX arrays" in text and "include_untracked=True" in text
        followed = pa.sweep(keep=[kept, x], include_untracked=True)
    assert (
        followed.released_bytes == about(hidden.nbytes) and "left" not in repr(followed) and plain
    )


def test_a_dry_run_frees_nothing():
    a, viewed = megabyte(name="a"), megabyte(name="viewed")
    view = np.asarray(viewed)
    result = pa.sweep(dry_run=True)
    assert [r.name for r in result.freed + result.skipped] == ["a", "viewed"]
    assert (a.valid, result.released_bytes, view[0]) == (True, 0, 1)


def test_an_input_of_a_pending_graph_is_freed_with_no_drop():
    a = megabyte(2.0)
    total = a.sum()
    result = pa.sweep(keep=total)
    assert (a.valid, result.released_bytes, total.item()) == (False, 0, MIB // 2)


def test_free_takes_holders_and_plain_arrays_and_is_harmless_twice():
    tree = {"a": megabyte(), "b": [plain_megabyte()]}
    before = active()
    pa.free(tree, None)
    pa.free(tree)
    assert before - active() == about(2 * MIB)
    tree["b"][0].set(mx.ones(MIB // 4))
    assert len(pa.sweep().freed) == 1


def test_freeing_does_not_keep_the_object_alive():
    a = megabyte()
    gone = weakref.ref(a)
    pa.sweep()
    del a
    assert gone() is None


def test_arrays_are_found_in_comprehensions_cells_and_module_code():
    run_code(
        """
        import pyarray as pa
        arrays = [pa.Array([i]) for i in range(3)]
        a = arrays[0]
        [pa.free(a) for a in arrays]
        def outer():
            cell = pa.Array([1])
            (lambda: pa.free(cell))()
            return cell
        class Body:
            b = pa.Array([1])
            pa.free(b)
        assert not any(x.valid for x in (*arrays, outer(), Body.b))
        """
    )


USES = [
    lambda a: a + 1,
    lambda a: 1 + a,
    lambda a: pa.Array(1.0) * a,
    lambda a: mx.array(1.0) < a,
    lambda a: mx.ones((2, 2)) @ a,
    lambda a: pa.Array([0.0]).__iadd__(a),
    lambda a: a[0],
    lambda a: a.__setitem__(0, 1),
    lambda a: a.T,
    lambda a: a.at[0],
    lambda a: a.tolist(),
    lambda a: a.clone(),
    lambda a: a.save("never.npy"),
    lambda a: pa.Array([a, a]),
    lambda a: core.concatenate([core.ones((1, 3)), a]),
    lambda a: core.eval({"a": a}),
    lambda a: core.grad(lambda v: v.sum())(a),
    lambda a: core.eval(mx.exp(a)),
    lambda a: (pa.Array(1.0) + mx.sum(a)).item(),
    lambda a: repr(pa.track(mx.exp(a))),
    lambda a: mx.eval(nn.Linear(3, 2)(a)),
    lambda a: mx.async_eval({"result": nn.relu(a)}),
    lambda a: mx.exp(a).tolist(),
    lambda a: print(mx.exp(a)),
    lambda a: bool(mx.sum(a)),
    lambda a: np.array(mx.exp(a)),
    lambda a: memoryview(mx.exp(a)),
    lambda a: mx.save(io.BytesIO(), mx.exp(a)),
    lambda a: mx.grad(lambda v: v * mx.sum(a).item())(mx.array(1.0)),
    lambda a: mx.eval(mx.compile(lambda v: mx.exp(mx.add(v, a)))(mx.ones(3, mx.float16))),
    lambda a: mx.export_function(os.devnull, lambda v: mx.add(v, a), mx.ones(3)),
    lambda a: mx.export_function(os.devnull, fun=lambda: mx.exp(a)),
    lambda a: mx.exporter(os.devnull, functools.partial(mx.add, mx.exp(a)))(mx.ones(3)),
    list,
    np.array,
    np.from_dlpack,
    pickle.dumps,
]


@pytest.mark.parametrize("use", USES)
def test_using_a_freed_array_says_what_where_and_what_to_do(use):
    a, other = pa.from_values(range(6), (2, 3), "float16", name="kv.keys"), pa.Array(1)
    pa.sweep()
    with pytest.raises(pa.FreedArrayError) as caught:
        use(a)
    assert "'kv.keys' (float16, 2x3) was freed by the sweep at test_sweep.py:" in str(caught.value)
    assert "pin it" in str(caught.value)
    assert isinstance(caught.value, RuntimeError)
    assert not other.valid


def test_the_error_names_the_weight_that_a_plain_layer_needed():
    model = pa.track(nn.Sequential(nn.Embedding(2, 2), nn.RMSNorm(2)), "model")
    pa.free(model.layers[1])
    with pytest.raises(pa.FreedArrayError, match=r"held by model\.layers\[1\]\.weight"):
        core.eval(model(mx.array([0])))


def test_the_error_is_ours_when_a_compiled_function_captured_a_freed_array():
    scale = pa.Array(2.0, name="scale")
    pa.free(scale)
    with pytest.raises(pa.FreedArrayError, match="'scale'"):
        core.eval(core.compile(lambda x: mx.exp(mx.add(x, scale)))(mx.ones(3)))


def test_the_error_is_ours_when_the_freed_array_is_gone():
    a = pa.Array(1.0)
    pa.free(a)
    result = mx.exp(a)
    del a
    for use in (core.eval, mx.eval, lambda x: mx.export_function(os.devnull, lambda: x)):
        with pytest.raises(pa.FreedArrayError, match="since been dropped"):
            use(result)


def test_what_does_not_need_a_freed_array_is_built_exported_and_fails_as_ever(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    pa.free(model.layers[1])
    assert nn.relu(mx.matmul(mx.ones(2), model.layers[1].weight)).shape == (2,)
    mx.export_function(path := str(tmp_path / "f.mlxfn"), lambda x: model.layers[0](x), mx.ones(2))
    assert mx.import_function(path)(mx.ones(2))[0].tolist() == model.layers[0](mx.ones(2)).tolist()
    with pytest.raises(ValueError, match="during function transformations"):
        mx.vmap(lambda x: x.item())(mx.ones(2))


def test_an_exporter_from_before_the_first_free_refuses_too(tmp_path):
    code = """
        import mlx.core as mx, mlx.nn as nn, pyarray as pa
        model = pa.track(nn.Linear(2, 2), "model")
        with mx.exporter("f.mlxfn", model) as exporter:
            pa.free(model)
            try:
                exporter(mx.ones(2))
            except pa.FreedArrayError as error:
                print(error)
        """
    assert "'model." in run_code(code, cwd=tmp_path).stdout


def test_a_freed_array_still_shows_itself():
    a = pa.Array([1], name="a")
    pa.free(a)
    assert repr(a) == str(a) == f"{a}"
    assert "'a' (int32, 1) was freed by free() at test_sweep.py:" in repr(a)
    assert (a.shape, a.size, len(a), a.pins, a in {a}) == ((1,), 1, 1, 0, True)


@pytest.mark.once
def test_a_million_operations_leave_the_registry_bounded():
    run_code(
        """
        import sys, pyarray as pa
        x = pa.Array([1.0])
        with pa.scope():
            before = sys.getallocatedblocks()
            for _ in range(1_000_000):
                y = x + x
            assert sys.getallocatedblocks() - before < 1000
        """
    )


def test_tracking_does_not_block_buffer_donation():
    x = megabyte()
    for _ in range(8):
        x = -x
    before = active()
    mx.reset_peak_memory()
    mx.eval(x)
    assert mx.get_peak_memory() < before + MIB / 2


def test_freeing_works_with_compilation_off(monkeypatch):
    monkeypatch.setenv("MLX_DISABLE_COMPILE", "1")
    result = run_code(
        """
        import mlx.core as mx, pyarray as pa
        a = pa.Array([1.0])
        pa.free(a)
        try:
            mx.eval(mx.exp(a))
        except RuntimeError:
            print("refused")
        """
    )
    assert result.stdout == "refused\n"


def test_the_error_names_the_callers_holder_and_not_a_callees_parameter():
    def total(items, first):
        return first + items[0]

    def forward(layer):
        return core.eval(layer(mx.ones(2)))

    history = {"losses": [pa.Array(1.0)]}
    model = nn.Sequential(nn.Linear(2, 2, bias=False))
    alone = pa.Array(2.0)
    pa.free(history, model, alone)
    for use, holder in (
        (lambda: total(history["losses"], 1), "history['losses'][0]"),
        (lambda: total([alone], alone), "alone"),
        (lambda: forward(model.layers[0]), "model.layers[0].weight"),
    ):
        with pytest.raises(pa.FreedArrayError, match=re.escape(f"held by {holder}.")):
            use()


@pytest.mark.parametrize("order", [list, reversed, lambda keys: sorted(keys, key=str)])
@pytest.mark.parametrize("container", [dict, OrderedDict, lambda items: list(dict(items).values())])
def test_a_large_containers_items_are_freed_one_by_one_in_any_order(container, order):
    layers = container((i, {"weight": mx.ones(1)}) for i in range(300))
    view = np.ndarray(1, np.float32, buffer=layers[150]["weight"])
    for i in order(range(300)):
        with pytest.raises(pa.PyArrayError) if i == 150 else nullcontext():
            pa.free(layers[i]["weight"])
    assert [i for i in range(300) if has_data(layers[i]["weight"])] == [150] and view[0] == 1


def test_an_array_that_only_a_library_or_garbage_holds_is_freed(kind, monkeypatch):
    make, options = kind
    with pa.scope(**options) as scope:
        monkeypatch.setattr(re.Scanner, "cache", [], False)
        re.Scanner.cache.append(make())
        gc.collect()
        cycle = [make()]
        cycle.append(cycle)
        del cycle
    assert not has_data(re.Scanner.cache[0]) and scope.result.skipped == ()


def test_the_error_finds_its_array_among_thousands_of_freed_ones():
    arrays = [pa.Array([i], name=f"row {i}") for i in range(2000)]
    pa.free(arrays)
    with pytest.raises(pa.FreedArrayError, match="'row 1234'"):
        core.eval(mx.exp(arrays[1234]))
