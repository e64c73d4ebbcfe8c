"""Why unloading gave nothing back."""

import gc
import types
import weakref

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from support.memory import MIB, about, plain_megabyte

import pyarray as pa
from pyarray.testing import assert_released


def load():
    model = nn.Sequential(nn.Linear(512, 512, bias=False), nn.Linear(512, 512, bias=False))
    mx.eval(model)
    return model


def evaluated(array):
    mx.eval(array)
    return array


def traced(model):
    weight = model.layers[0].weight
    function = mx.compile(lambda x: x @ weight)
    mx.eval(function(mx.ones(512)))
    return function


def names(paths):
    return {path.partition("() -> ")[2] or path for path in paths}


def test_the_report_says_what_was_still_held_at_exit():
    class Loader:
        last = None

    def program(forget):
        Loader.last, line = load(), load.__code__.co_firstlineno + 1
        mx.async_eval(Loader.last(mx.ones((2048, 512))))
        if forget:
            Loader.last = None
        return line

    with pa.record() as recording:
        line = program(forget=False)
    (held,) = recording.report.at_exit
    assert (held.holder, held.arrays, held.bytes) == ("Loader.last.layers[*].weight", 2, 2 * MIB)
    assert held.site.endswith(f"test_unloading.py:{line}")
    assert "held at exit" in str(recording.report) and recording.report.findings == []
    with pa.record() as recording:
        program(forget=True)
    assert recording.report.at_exit == [] and "at exit" not in str(recording.report)


def test_why_takes_a_holder():
    model = load()
    server = types.SimpleNamespace(models={"chat": model}, head=model.layers[0])
    assert names(pa.why(model)) == {"model", "server.models['chat']"} and server


def test_why_names_what_else_keeps_the_buffers():
    model = load()
    weight, other = model.layers[0].weight, plain_megabyte()
    kept = types.SimpleNamespace(
        head=model.layers[1],
        row=evaluated(weight[:1]),
        view=np.asarray(weight),
        norm=weight.square().sum(),
        forward=traced(model),
        unrelated=[other[0], other.sum(), mx.compile(lambda x: model(x), inputs=model.state)],
    )
    del weight
    found = names(pa.why(model, shared=True))
    assert found >= {
        "model",
        "kept.head (holds part of it)",
        "kept.view.base.obj (holds part of it)",
        "kept.row (shares a buffer)",
        "kept.norm (pending graph)",
        "kept.forward (compiled function)",
    }
    assert not [path for path in found if "unrelated" in path and path.endswith(")")] and kept


def test_an_unload_that_frees_passes_and_nothing_is_kept():
    model = load()
    gone = weakref.ref(model)
    with assert_released(model):
        mx.eval(model(mx.ones(512)))
        mx.synchronize()
        del model
        assert gone() is None
        replacement = load()  # It reuses the very same buffers.
        mx.clear_cache()
    with assert_released(replacement):
        pa.free(replacement)
        mx.clear_cache()


KEEPERS = {
    "holder": (lambda model: model.layers[0], r"held by .*kept\.it\.weight"),
    "slice": (lambda model: evaluated(model.layers[0].weight[7:8]), r"held by .*kept\.it"),
    "view": (lambda model: np.asarray(model.layers[0].weight), r"held by .*kept\.it\.base"),
    "graph": (lambda model: model.layers[0].weight.sum(), r"no array, by .*kept\.it \(pending"),
    "compiled": (traced, r"held by .*kept\.it -> <lambda>\(\) -> weight"),
}


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(("keep", "message"), KEEPERS.values(), ids=KEEPERS)
def test_a_failed_unload_says_what_stayed_and_who_holds_it(keep, message, inside):
    model, kept = load(), types.SimpleNamespace()
    if not inside:
        kept.it = keep(model)
    with pytest.raises(AssertionError, match=message) as caught, assert_released(model):
        if inside:
            kept.it = keep(model)
        del model
        mx.synchronize()
        mx.clear_cache()
    assert str(caught.value).startswith("1.0 MiB of 2.0 MiB was not released")


def test_weights_that_only_a_trace_still_has_are_blamed_on_its_function():
    holder = types.SimpleNamespace(model=load())
    forward = mx.compile(lambda x: holder.model(x))
    mx.eval(forward(mx.ones(512)))
    expected = r"2.0 MiB  held with no array, by .*forward \(compiled function\)"
    with pytest.raises(AssertionError, match=expected), assert_released(holder.model):
        holder.model = None


def test_it_says_when_memory_only_went_to_the_buffer_cache_or_waits_in_a_cycle():
    model = load()
    mx.clear_cache()
    with pytest.raises(AssertionError, match="only went to MLX's buffer"), assert_released(model):
        del model
    model = load()
    model.owner = types.SimpleNamespace(model=model)
    gc.disable()
    try:
        with pytest.raises(AssertionError, match=r"gc\.collect"), assert_released(model):
            del model
    finally:
        gc.enable()


def test_a_check_that_could_not_fail_is_refused_and_an_error_passes_through():
    with pytest.raises(ValueError, match="nothing to check"):
        assert_released(nn.Linear(2, 2))
    with pytest.raises(KeyError), assert_released(array := plain_megabyte()):
        raise KeyError(array.size)


def test_free_says_what_came_back():
    model = load()
    row = evaluated(model.layers[0].weight[:1])
    result = pa.free(model)
    assert (len(result.freed), result.released_bytes, row.size) == (2, about(MIB), 512)
    assert pa.free(model) == pa.SweepResult()
