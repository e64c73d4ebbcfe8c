"""What each part of a peak is, whose it is, and which line made it."""

import json
from collections import Counter

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_map
from support import attention
from support.memory import MIB, about, peak_of, ready
from support.processes import ROOT, command
from support.training import in_turn, linear_layers, train

import pyarray as pa
from pyarray._holders import roots
from pyarray._inspection.holder_search import Search
from pyarray._inspection.sampler import Sampler
from pyarray._probe import probe


def by_role(parts):
    sizes = Counter()
    for part in parts:
        sizes[part.role] += part.bytes
    return sizes


def held_by(peak, name):
    return [row for row in peak.held if row.holder.endswith(name)]


@pytest.mark.native
@pytest.mark.parametrize("compiled", [False, True])
def test_old_weights_and_moments_go_by_their_holders(compiled):
    def program():
        train(ready(linear_layers(4)), optim.Adam(1e-3), mx.ones((512, 256)), compiled=compiled)

    peak = peak_of(program)
    assert by_role(held_by(peak, "-> model")) == {"weights": about(MIB)}
    assert by_role(held_by(peak, "-> optimizer")) == {"optimizer": about(2 * MIB)}
    assert by_role(peak.temporaries)["activations"] >= MIB


def test_the_weight_and_not_a_moment_is_the_input_of_a_first_compiled_step():
    def program():
        model, optimizer = ready(linear_layers(4)), optim.Adam(1e-3)

        def step():
            optimizer.update(model, nn.value_and_grad(model, lambda: model(x).sum())()[1])

        x, state = ready(mx.ones((512, 256))), [model.state, optimizer.state]
        mx.compile(step, inputs=state, outputs=state)()
        ready(state)

    peak = peak_of(program)
    held = by_role(peak.held)
    assert (held["weights"], held["optimizer"]) == (about(MIB), about(0))


def test_the_old_values_of_plain_parameters_go_by_their_variable():
    def program():
        parameters, x = ready([mx.eye(512) for _ in range(4)]), ready(mx.ones((2, 512)))
        gradients = mx.grad(lambda ws: sum((x @ w).square().sum() for w in ws))(parameters)
        parameters = tree_map(lambda w, g: w - g, parameters, gradients)
        ready(parameters)

    assert sum(row.bytes for row in held_by(peak_of(program), "parameters[*]")) == 4 * MIB


@pytest.mark.native
def test_frozen_weights_keep_their_line_through_a_compiled_step():
    def program():
        model = in_turn(linear_layers(16))
        model.freeze()
        model.layers[-1].unfreeze()
        train(model, optim.Adam(1e-3), mx.ones((64, 256)), compiled=True, steps=3)

    with pa.record() as recording:
        program()
    (row,) = held_by(recording.report.peak, "-> model")
    assert row.site.endswith(f"training.py:{linear_layers.__code__.co_firstlineno + 2}")


def test_weights_that_a_compiled_step_passes_on_take_no_more_of_the_hosts_memory():
    state = ready([mx.array([i]) for i in range(500)])
    step = mx.compile(lambda: None, inputs=state, outputs=state)
    with pa.record():
        for count in (20, 400):
            before = probe.malloc_bytes()
            for _ in range(count):
                step()
        assert probe.malloc_bytes() - before < MIB


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)

    def __call__(self, x):
        heads = self.project(x)[:, None]
        return mx.fast.scaled_dot_product_attention(heads, heads, heads, scale=1)[:, 0]


class Trainer(nn.Sequential):
    def fit(self, x):
        train(self, optim.SGD(0.1), x, compiled=True)


@pytest.mark.parametrize("by_a_method", [False, True])
def test_the_temporaries_of_a_compiled_step_have_their_layer_and_line(by_a_method):
    def program():
        model, x = Trainer(Block(), Block(), Block()), mx.ones((1, 256, 8))
        model.fit(x) if by_a_method else train(model, optim.SGD(0.1), x, compiled=True)

    scores = [row for row in peak_of(program).temporaries if row.shape[-2:] == (256, 256)]
    line = f"test_roles.py:{Block.__call__.__code__.co_firstlineno + 2}"
    waiting = [row for row in scores if row.role == "activations"]
    assert waiting and all(row.site.endswith(line) for row in waiting)
    assert all(row.module.startswith("model.layers[") for row in scores)


@pytest.mark.native
@pytest.mark.parametrize("memory", [attention.Memory, attention.PackedMemory])
def test_a_cache_and_the_old_copy_that_it_replaces_go_by_its_holder(memory):
    peak = peak_of(lambda: attention.read(memory))
    cache = [row for row in peak.held if row.role == "cache"]
    assert all(row.holder.startswith("read() -> memories[*].parts") for row in cache)
    assert sum(row.bytes for row in cache) > 0.8 * peak.bytes
    assert all(row.bytes < MIB / 8 for row in peak.held if "pending graph" in row.holder)


@pytest.mark.native
def test_weights_that_wait_to_be_converted_are_a_load_from_their_line(tmp_path):
    def program():
        mx.eval(model := linear_layers(16))
        nn.quantize(model)
        ready(model)

    peak = peak_of(program, path := tmp_path / "run.jsonl")
    assert (peak.held[0].role, peak.held[0].bytes) == ("loading", 4 * MIB)
    assert "training.py" in peak.held[0].site and "a load in progress 4.0 MiB" in repr(peak)
    assert {row.role for row in peak.temporaries} == {"weights"}
    assert repr(peak) in command("show", path).stdout
    assert (
        json.loads(command("show", "--json", path).stdout)["peak"]["held"][0]["role"] == "loading"
    )


def counting(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(None) or function(*a, **k))
    return calls


@pytest.mark.parametrize("layers", [100, 1000])
def test_copying_a_model_in_takes_few_samples_and_no_walk_and_is_explained(layers, monkeypatch):
    def program():
        model = linear_layers(layers, width=32)
        samples.clear(), walks.clear()
        model.update(tree_map(lambda p: mx.array(np.ones(p.shape, np.float32)), model.parameters()))
        mx.eval(model.parameters())
        assert len(samples) <= 16

    samples, walks = counting(monkeypatch, Sampler, "take"), []
    far = Search._search_far
    monkeypatch.setattr(
        Search, "_search_far", lambda s, places: walks.append(s._search_cache) or far(s, places)
    )
    peak = peak_of(program)
    assert not any(walks)
    assert by_role(held_by(peak, "-> model")) == {"weights": layers * 4096}


def test_a_search_skips_the_middle_of_a_deep_stack_until_it_holds_something(monkeypatch):
    def descend(depth, holds):
        kept = ready(mx.arange(MIB)) if holds and depth == 300 else None
        if depth:
            return descend(depth - 1, holds), kept
        return ready((mx.arange(MIB // 4) + 1).sum())

    frames, samples = (
        counting(monkeypatch, roots, "variables"),
        counting(monkeypatch, Sampler, "take"),
    )
    with pa.record():
        samples.clear(), frames.clear()
        descend(600, holds=False)
        assert len(frames) < 300 * len(samples)
    assert held_by(peak_of(lambda: descend(600, holds=True)), "descend() -> kept")


@pytest.mark.native
def test_vjp_has_a_backward_pass_too():
    def forward(x):
        for _ in range(24):
            x = mx.sin(x)
        return x

    x = ready(mx.arange(2.0**16))
    peak = peak_of(lambda: ready(mx.vjp(forward, [x], [x])[1]))
    assert by_role(peak.temporaries)["activations"] > peak.bytes / 3


def test_layers_that_are_replaced_in_turn_are_still_weights():
    def program():
        model, x = linear_layers(8), mx.ones(256)
        for i in range(8):
            model.layers[i] = ready(nn.Linear(256, 256, bias=False))
            mx.eval(x := model.layers[i](x))

    assert by_role(peak_of(program).held)["weights"] >= 1.5 * MIB


def test_a_stored_recording_has_its_roles_its_idle_fix_and_its_steps(tmp_path):
    sample = ROOT / "tests/samples/recording-2-stacks-roles.jsonl"
    report = json.loads(command("show", "--json", sample).stdout)
    assert {row["role"] for row in report["peak"]["held"]} >= {"weights", "optimizer"}
    assert report["idle"][0]["fix"].startswith("drop this reference")
    assert command("export", sample, "-o", tmp_path / "trace.json").returncode == 0
    assert "Step's peak" in (tmp_path / "trace.json").read_text()


def test_an_older_recording_has_no_roles_and_no_fix():
    sample = ROOT / "tests/samples/recording-2-stacks-idle.jsonl"
    report = json.loads(command("show", "--json", sample).stdout)
    assert {row["role"] for row in report["peak"]["temporaries"]} == {None}
    assert report["idle"][0]["fix"] == "" and "made of" not in command("show", sample).stdout
