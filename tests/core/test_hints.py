"""What pyarray says to a new user whose scope or sweep leaves plain arrays behind."""

import asyncio
import gc
from contextlib import contextmanager

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from structlog.testing import capture_logs
from support.memory import MIB, about, active, has_data, megabyte, plain_megabyte, ready

import pyarray as pa
from pyarray._probe import probe


@contextmanager
def warnings():
    found = []
    with capture_logs() as logs:
        yield found
    found += [log for log in logs if log["log_level"] == "warning"]


def test_a_scope_that_frees_nothing_says_so_once_for_its_line_and_the_fix_works():
    history, needed, before = [], [], active()
    with warnings() as logs:
        for _ in range(3):
            with pa.scope():
                history.append(plain_megabyte())
        with pa.scope():
            history.append(plain_megabyte())
    first, second = logs
    assert (first["event"], first["bytes"]) == ("pyarray.untracked", MIB)
    assert "test_hints.py:" in first["site"] and first["site"] != second["site"]
    assert "pin what must survive" in first["fix"] and "include_untracked=True" in first["fix"]

    with warnings() as logs, pa.pinned(needed), pa.scope(include_untracked=True):
        history.append(plain_megabyte())
        needed.append(plain_megabyte())
    assert not logs and has_data(needed[0]) and active() - before == about(5 * MIB)


LEFT_FOR_A_REASON = {
    "small": lambda scope: ready(mx.arange(MIB // 8)),
    "pending": lambda scope: mx.arange(MIB),
    "broadcast": lambda scope: ready(mx.broadcast_to(mx.array(1.0), (MIB,))),
    "kept": lambda scope: scope.keep(plain_megabyte()),
    "pinned": lambda scope: [array := plain_megabyte(), pa.pin(array)],
    "beside one that is freed": lambda scope: [plain_megabyte(), megabyte()],
}


@pytest.mark.parametrize("make", LEFT_FOR_A_REASON.values(), ids=LEFT_FOR_A_REASON)
def test_any_other_scope_is_silent(make):
    with warnings() as logs, pa.scope() as scope:
        made = make(scope)
    assert made is not None and not logs


def test_a_scope_that_pyarray_opens_is_silent():
    history = []

    def work(batch):
        history.append(plain_megabyte())
        return batch + 1

    with warnings() as logs:
        pa.map_batches(work, mx.arange(4))
    assert history and not logs


def test_the_warning_neither_waits_nor_walks_the_heap(monkeypatch):
    history = []
    with pa.scope():  # The first scope checks the probe.
        pass
    for module, name in ((mx, "synchronize"), (gc, "get_objects"), (probe, "instances")):
        monkeypatch.setattr(module, name, None)
    with warnings() as logs, pa.scope():
        history.append(plain_megabyte())
    assert len(logs) == 1


def test_a_scoped_function_warns_once_however_many_lines_call_it():
    history = []

    @pa.scoped
    def request():
        history.append(plain_megabyte())

    with warnings() as logs:
        request()
        request()
    (log,) = logs
    assert log["site"].endswith(f"test_hints.py:{request.__wrapped__.__code__.co_firstlineno}")


def test_scoped_takes_include_untracked():
    history, before = [], active()

    def request():
        history.append(plain_megabyte())
        return plain_megabyte()

    async def request_later():
        return request()

    freeing = pa.scoped(include_untracked=True)
    results = [freeing(request)(), asyncio.run(freeing(request_later)())]
    assert all(map(has_data, results)) and active() - before == about(2 * MIB)


def test_a_sweep_names_whose_plain_arrays_it_left_and_pinning_those_keeps_training_whole():
    model, adam, history, spared = nn.Linear(64, 64), optim.Adam(1e-3), [], plain_megabyte()

    def step():
        adam.update(model, nn.value_and_grad(model, lambda: model(mx.ones((8, 64))).sum())()[1])
        mx.eval(model, adam.state)
        history.append(plain_megabyte())

    pa.pin(model)
    step()
    assert "held by history, adam. " in repr(pa.sweep(keep=spared))
    pa.pin(adam)
    assert pa.sweep(keep=spared, include_untracked=True).released_bytes == about(MIB)
    step()


def test_a_sweep_looks_for_holders_only_when_it_is_shown(monkeypatch):
    early = plain_megabyte()
    with monkeypatch.context() as patch:
        patch.setattr(probe, "instances", None)
        result = pa.sweep()
    late = early
    del early
    assert "held by late" in repr(result) and "held by late" in result._repr_html_()
    before = active()
    del late
    assert before - active() == about(MIB) and "held by" not in repr(result)


@pytest.mark.parametrize("dtype", [mx.float32, np.float32, np.dtype("int8"), "bfloat16", float])
def test_a_dtype_in_place_of_the_shape_says_to_name_it(dtype):
    with pytest.raises(TypeError, match=r"Write from_values\(values, dtype="):
        pa.from_values([1, 2], dtype)
    assert pa.from_values([1, 2], dtype=dtype).tolist() == [1, 2]


def test_the_error_for_an_array_in_use_can_be_caught_by_name():
    array = megabyte()
    view = np.array(array, copy=False)
    with pytest.raises(pa.InUseError):
        pa.free(array)
    assert view[0] == 1
