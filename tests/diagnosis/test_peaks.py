"""The peak in a report: its size, its parts, and the advice that follows."""

import json

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from support.memory import MIB, active, peak_of, plain_megabyte
from support.processes import command

import pyarray as pa


def line_of(function, offset):
    return f"test_peaks.py:{function.__code__.co_firstlineno + offset}"


def holder(peak, name):
    (row,) = [row for row in peak.held if name in row.holder]
    return row


def all_logits():
    head, states = nn.Linear(16, 8192, bias=False), mx.ones((1, 512, 16))
    mx.eval(head, states)
    last = head(states)[:, -1]
    mx.eval(last)


def test_it_has_the_line_and_the_largest_temporary_and_advises_to_slice():
    peak = peak_of(all_logits)
    assert peak.site.endswith(line_of(all_logits, 4)) and peak.explained > 0.95
    top = peak.temporaries[0]
    assert (top.operation, top.shape, top.bytes) == ("Matmul", (1, 512, 8192), 16 * MIB)
    assert top.site.endswith(line_of(all_logits, 3)) and top.module == "head"
    assert peak.advice.startswith("slice") and not holder(peak, "head.weight").unused


@pytest.mark.parametrize("used_later", [False, True])
def test_what_is_not_used_then_or_later_is_marked_and_should_go_first(used_later):
    def program():
        earlier_stage = [plain_megabyte() for _ in range(8)]
        mx.eval(mx.exp(mx.arange(2.0 * MIB)).sum())
        if used_later:
            mx.eval([part.sum() for part in earlier_stage])

    peak = peak_of(program)
    row = holder(peak, "earlier_stage")
    assert (row.arrays, row.bytes, row.unused) == (8, 8 * MIB, not used_later)
    assert peak.advice.startswith("chunk" if used_later else "drop program() -> earlier_stage")


def test_a_graph_that_waits_with_its_batches_should_be_evaluated_more_often():
    def program():
        weight = mx.array(1.0)
        for _ in range(16):
            batch = mx.array(np.ones(MIB // 4, np.float32))
            weight = weight - mx.grad(lambda w, x: (w * x.mean()) ** 2)(weight, batch)
        mx.eval(weight)

    peak = peak_of(program)
    assert holder(peak, f"inputs made at tests/diagnosis/{line_of(program, 3)}").bytes == 15 * MIB
    assert not holder(peak, "-> batch").unused and peak.advice.startswith("evaluate more often")


def test_what_only_another_pending_graph_holds_is_charged_to_its_holder():
    def program():
        never_evaluated = [plain_megabyte().sum() for _ in range(12)]
        mx.eval(mx.arange(MIB).max())
        return never_evaluated

    peak = peak_of(program)
    assert holder(peak, "never_evaluated[*]").bytes == 12 * MIB and peak.explained > 0.95


def test_activations_that_wait_for_the_backward_pass_should_be_fitted_or_fewer():
    def loss(weights, x):
        for weight in weights:
            x = mx.tanh(x @ weight)
        return x.sum()

    def program(rows=8192):
        weights, x = [mx.eye(16) for _ in range(24)], mx.random.normal((rows, 16))
        mx.eval(weights, x)
        mx.eval(mx.grad(loss)(weights, x))

    peak = peak_of(program)
    assert peak.advice.startswith("pyarray run --fit") and "Or use a smaller batch" in peak.advice
    assert peak.temporaries[0].site.endswith(line_of(loss, 2))
    assert peak_of(lambda: program(2048)).bytes < peak.bytes / 2
    with pa.budget(peak.fit_bytes, fit=True):
        assert peak_of(program).bytes <= peak.fit_bytes < peak.bytes / 2


def test_a_peak_below_an_earlier_one_is_modelled_and_the_counter_is_left_alone():
    mx.eval(mx.arange(16 * MIB))
    counter = mx.get_peak_memory()
    peak = pa.find_leaks(all_logits, steps=3).peak
    assert mx.get_peak_memory() == counter and not peak.measured
    assert peak.bytes - active() == pytest.approx(16.5 * MIB, rel=0.05)
    assert "not measured" in repr(peak)


def test_it_is_in_the_recording_the_json_and_the_page(tmp_path):
    peak = peak_of(all_logits, path := tmp_path / "run.jsonl")
    assert repr(peak) in command("show", path).stdout
    stored = json.loads(command("show", "--json", path).stdout)["peak"]
    assert stored["bytes"] == peak.bytes and stored["temporaries"][0]["shape"] == [1, 512, 8192]
    assert set(stored["held"][0]) == {"holder", "arrays", "bytes", "site", "unused", "role"}
    assert "Matmul float32 1x512x8192" in peak._repr_html_()


def test_a_program_that_allocates_nothing_has_none():
    with pa.record() as recording:
        mx.ones(3) + 1
    assert recording.report.peak is None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 2048)

    def __call__(self, x):
        logits = self.head(self.body(x))
        return logits * mx.exp(-logits) + logits.max()


def test_under_compile_a_temporary_keeps_its_layer_and_a_fused_one_takes_a_neighbours():
    def program():
        model = Net()
        step = mx.compile(lambda x: model(x).sum(), inputs=model.state)
        for _ in range(2):
            mx.eval(step(mx.ones((1024, 4))))

    top = peak_of(program).temporaries[0]
    assert (top.operation, top.module) == ("AddMM", "model.head")
    assert top.site.endswith(line_of(Net.__call__, 1))

    def fused():
        grow = lambda x: mx.exp(x.sum(0)[:, None] * mx.arange(4096.0))  # noqa: E731
        mx.eval(mx.compile(grow)(mx.ones((2, 1024))))

    top = peak_of(fused).temporaries[0]
    assert top.operation == "Compiled" and top.site.endswith(line_of(fused, 1))


def test_a_compiled_function_that_each_layer_calls_is_not_put_down_to_the_first():
    wide = mx.compile(lambda x: (x[:, None] * x).cumsum(0))

    class Layer(nn.Module):
        def __call__(self, x):
            return wide(x)

    def program():
        first, second = Layer(), Layer()
        first(mx.arange(1024.0))
        mx.eval(second(mx.arange(1024.0)))

    assert peak_of(program).temporaries[0].module == "second"


def test_a_temporary_that_another_graph_goes_on_holding_counts_once():
    def program():
        hidden = mx.exp(mx.arange(2.0 * MIB))
        loss, still_lazy = hidden.sum(), hidden[:2]
        del hidden
        mx.eval(loss)
        return still_lazy

    peak = peak_of(program)
    parts = sum(row.bytes for row in peak.held + peak.temporaries)
    assert parts == pytest.approx(peak.bytes, rel=0.01) and peak.temporaries[0].bytes == 8 * MIB
