"""What reports and errors say of weights: with offloading, and where it would help."""

import json
import re

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from structlog.testing import capture_logs
from support.memory import active, bits, ready
from support.processes import command
from support.weights import (
    LAYERS,
    MATRIX,
    MODEL,
    SIDE,
    forward,
    load_layers,
    noise,
    offloading,
    save,
    save_layers,
    steps,
    tokens,
)

import pyarray as pa
from pyarray._base.text import format_bytes, parse_bytes


def experts(model):
    file = save(model.replace("model.", "experts."), all=noise(4 * LAYERS, SIDE, SIDE))

    def program():
        table, x = ready(mx.load(file)["all"]), tokens(1)
        for _ in range(9):
            picks = mx.argsort(x[0, : len(table)])[:2]
            mx.eval(x := mx.gather_mm(x, table, rhs_indices=picks).sum(0))
        return x

    return program


def stages(model):
    files = [save_layers(model.replace("model.", f"{i}."), seed=20 * i) for i in range(3)]
    return lambda: [steps(layers, 6) for layers in list(map(load_layers, files))]


def converting(model):
    def program():
        layers, x = ready([mx.quantize(weight) for weight in load_layers(model)]), tokens()
        for parts in layers:
            x = mx.quantized_matmul(x, *parts)
        return ready(x)

    return program


def long_steps(model):
    layers = {f"w{i:03}": noise(32, 32, seed=i) for i in range(512)}
    file = save(model.replace("model.", "deep."), **layers)
    return lambda: ready(forward(load_layers(file), mx.ones((2048, 32))))


def recorded(program):
    mx.clear_cache()
    mx.reset_peak_memory()
    with pa.record() as recording:
        found = bits(program())
    return found, recording.report


@pytest.mark.parametrize(
    ("case", "share"), [(experts, 0.15), (stages, 0.45), (converting, 0.4), (long_steps, 0.5)]
)
def test_the_advised_budget_is_met_with_the_same_bits_and_saves_what_it_says(model, case, share):
    program = case(model)
    expected, plain = recorded(program)
    budget = re.search(r'--offload --budget "(.+?)" gives the same results', plain.peak.advice)[1]
    assert budget == format_bytes(plain.peak.offload_bytes) and plain.peak.offloaded is None

    def offloaded():
        with pa.budget(budget, offload=True):
            return ready(program())

    found, report = recorded(offloaded)
    assert found == expected and report.findings == []
    assert mx.get_peak_memory() <= parse_bytes(budget) <= share * plain.peak.bytes


@pytest.mark.parametrize(("case", "evaluations"), [(experts, 9), (long_steps, 1)])
def test_the_advice_gives_the_bytes_that_each_evaluation_reads(model, case, evaluations):
    program = case(model)
    peak = recorded(program)[1].peak
    each = parse_bytes(re.search(r"reads about (.+?) for each evaluation", peak.advice)[1])
    with offloading(peak.offload_bytes - active()) as done:
        program()
    assert done.read == pytest.approx(evaluations * each, rel=0.2)


def block_by_block(model):
    x = tokens()
    for weight in load_layers(model) * 8:
        mx.eval(x := forward([weight], x))


def experts_from_numpy(model):
    table = mx.array(noise(LAYERS, SIDE, SIDE))
    mx.eval(mx.load(model)["w00"], mx.gather_mm(tokens(1), table, rhs_indices=mx.array([1])))


def experts_from_npy(model):
    np.save(file := model.replace(".safetensors", ".npy"), noise(LAYERS, SIDE, SIDE))
    mx.eval(mx.gather_mm(tokens(1), mx.load(file), rhs_indices=mx.array([1])))


def read_through_numpy(model):
    views = [np.asarray(weight) for weight in load_layers(model)]
    mx.eval(tokens() + len(views))


@pytest.mark.parametrize(
    "program",
    [
        lambda model: steps(load_layers(model)),
        block_by_block,
        experts_from_numpy,
        experts_from_npy,
        read_through_numpy,
        lambda model: mx.eval(forward(load_layers(model)[:1], mx.ones((1 << 13, SIDE)))),
    ],
)
def test_offloading_is_not_advised_where_it_would_not_help(model, program):
    with pa.record() as recording:
        program(model)
    peak = recording.report.peak
    assert peak.offload_bytes is None and "--offload" not in peak.advice


def test_kept_weights_go_under_their_holder_and_the_report_says_what_was_read(model, tmp_path):
    with offloading(MODEL // 2) as done, pa.record(tmp_path / "run.jsonl") as recording:
        layers = [weight * 2 for weight in load_layers(model)]
        steps(layers)
        holder, totals = (snapshot := pa.snapshot()).holders[0], snapshot.totals
    assert holder.holder.endswith("layers[*]") and MODEL // 4 <= holder.bytes <= MODEL // 2
    assert totals.active_bytes - totals.reachable_bytes < MATRIX // 4
    peak = recording.report.peak
    assert peak.explained > 0.95 and not any(row.unused for row in peak.held[:1])
    assert (peak.offloaded.read_bytes, peak.offloaded.spilled_bytes) == (done.read, done.spilled)
    assert peak.offloaded.weights_bytes >= MODEL and recording.report.budget.offload
    assert peak.fit_bytes is peak.offload_bytes is None
    assert f"read {format_bytes(done.read)}, and spilled" in str(peak)
    shown = json.loads(command("show", "--json", tmp_path / "run.jsonl").stdout)
    assert shown["peak"]["offloaded"] == dict(peak.offloaded) and shown["budget"]["offload"]


def test_hundreds_of_weights_that_come_into_memory_over_time_are_explained_and_no_finding(tmp_path):
    file = save(tmp_path / "many.safetensors", **{str(i): noise(64, 64) for i in range(300)})
    with offloading(MODEL), pa.record() as recording:
        weights, x = mx.load(file), mx.ones((1, 64))
        for weight in weights.values():
            mx.eval(x := mx.tanh(x @ weight))
    assert recording.report.findings == [] and recording.report.peak.explained > 0.9


def test_a_leak_beside_offloaded_weights_is_still_found(model):
    with offloading(MODEL), pa.record() as recording:
        layers, history = load_layers(model), []
        for _ in range(12):
            history.append(ready(mx.tile(forward(layers), (64, 1))))
    (finding,) = recording.report.findings
    assert "history" in finding.holder


def test_a_soft_run_that_went_over_names_a_budget_that_it_meets(model):
    with pa.record() as recording, pa.budget(active() + MATRIX // 2, offload=True, soft=True):
        steps(load_layers(model))
    peak = recording.report.peak
    assert "--offload" in peak.advice and peak.offload_bytes < active() + MODEL // 4
    with offloading(peak.offload_bytes - active()):
        steps(load_layers(model))


@pytest.mark.parametrize("options", [{"fit": True}, {"strict": True}, {}])
def test_a_refusal_because_of_weights_names_offloading_which_cures_it(model, options):
    with (
        pytest.raises(pa.MemoryBudgetError, match=r"With --offload, 4\.0 MiB of weights"),
        pa.record(),
        pa.budget(active() + MODEL // 2, **options),
    ):
        steps(load_layers(model))
    with offloading(MODEL // 2):
        steps(load_layers(model))


def test_a_refusal_because_of_temporaries_does_not(model):
    with pytest.raises(pa.MemoryBudgetError) as caught, pa.budget(active() + 2 * MODEL, fit=True):
        mx.eval(forward(load_layers(model), mx.ones((1 << 16, SIDE))))
    assert "offload" not in str(caught.value).replace(__name__, "").replace("tests/offload", "")


def module_of(weights):
    module = nn.Module()
    module.layers = list(weights)
    return module


def from_npy(model):
    np.save(file := model.replace(".safetensors", ".npy"), noise(SIDE, SIDE))
    return lambda: mx.load(file)


def from_a_file_object(model):
    def load():
        with open(save_layers(model, 1), "rb") as file:
            return mx.load(file)["w00"]

    return load


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (from_npy, r"model\.npy was not loaded as safetensors"),
        (from_a_file_object, r"model\.safetensors was not loaded as safetensors, by its path"),
        (lambda model: lambda: mx.array(noise(SIDE, SIDE)), "from NumPy"),
    ],
)
def test_a_refusal_says_which_weights_cannot_be_offloaded_and_what_to_do(model, source, cause):
    load, network = source(model), module_of([])
    text = rf"network\.layers\[\*\] holds cannot be offloaded: .*{cause}.*mx\.save_safetensors"
    budget = pa.budget(active() + MODEL // 2, offload=True)
    with pytest.raises(pa.MemoryBudgetError, match=text), budget:
        for _ in range(LAYERS):
            network.layers.append(ready(load()))


def test_weights_from_before_the_block_are_named_by_an_error_or_a_warning(model):
    limit, network = active() + MODEL // 2, module_of(load_layers(model))
    text = r"network\.layers\[\*\] holds cannot be offloaded: .* was there before the budget"
    with pytest.raises(pa.MemoryBudgetError, match=text), pa.budget(limit, offload=True):
        steps(network.layers)
    with capture_logs() as logs, pa.budget(limit, offload=True, soft=True):
        steps(network.layers)
    assert re.search(text, logs[0]["fix"])


def test_batches_and_temporaries_are_not_taken_for_weights_that_stay(model, tmp_path):
    np.save(tmp_path / "labels.npy", np.arange(10))
    with offloading(MODEL // 2):
        layers, _ = load_layers(model), mx.load(tmp_path / "labels.npy")
        for _ in range(8):
            mx.eval(forward(layers[:1], tokens(SIDE)).sum())
        with pytest.raises(pa.MemoryBudgetError) as caught:
            mx.eval(forward(layers, mx.ones((1 << 12, SIDE))))
    assert "cannot be offloaded" not in str(caught.value)


@pytest.mark.parametrize("case", [converting, lambda model: lambda: block_by_block(model)])
def test_two_recordings_at_once_give_the_same_advice(model, case):
    with pa.record() as outer, pa.record() as inner:
        case(model)()
    assert outer.report.peak.offload_bytes == inner.report.peak.offload_bytes
