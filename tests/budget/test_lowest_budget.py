"""`report.peak.fit_bytes`, and the advice that is made of it."""

import json
import re
import shlex

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from support.memory import MIB, active, peak_of, plain_megabyte, ready
from support.processes import ROOT, command, pyarray
from support.training_cases import dropout, layers, lstm, recurrence

import pyarray as pa
from pyarray._base.text import format_bytes, parse_bytes, rounded_up


def steps_of(case):
    return lambda: [mx.eval(build()) for build in [case()] * 2]


def lazy_first_step_and_varying_batches():
    model, optimizer, losses = layers(), optim.Adam(1e-3), []
    gradient = nn.value_and_grad(model, lambda x: model(x).square().mean())
    for rows in [900, 1024, 300, 1000, 200, 800, 700, 990]:
        loss, grads = gradient(mx.random.normal((rows, 64)))
        optimizer.update(model, grads)
        mx.eval(loss, model.parameters(), optimizer.state)
        losses.append(loss)


def a_lower_peak_that_no_plan_lowers():
    for build in [dropout(), lambda: mx.arange(2 * MIB).max()]:
        mx.eval(build())


def more_held_later():
    build, held = dropout(), []
    for _ in range(5):
        mx.eval(build())
        held.append(plain_megabyte())


def many_lines():
    mx.eval(dropout()())
    exec("ready(mx.arange(MIB).max())\n" * 80)


@pytest.mark.parametrize(
    "program",
    [
        steps_of(lstm),
        steps_of(recurrence),
        lazy_first_step_and_varying_batches,
        a_lower_peak_that_no_plan_lowers,
        more_held_later,
        many_lines,
    ],
)
def test_the_advised_budget_is_met_and_one_a_fifth_lower_is_not(program):
    before, plain = active(), peak_of(program)
    assert f'--fit --budget "{format_bytes(plain.fit_bytes)}"' in plain.advice
    assert "checkpoint" not in plain.advice
    with pa.budget(plain.fit_bytes, fit=True):
        fitted = peak_of(program)
    assert fitted.bytes <= plain.fit_bytes <= 0.8 * plain.bytes and fitted.fit_bytes is None
    lower = before + int(0.8 * (plain.fit_bytes - before))
    with pytest.raises(pa.MemoryBudgetError), pa.budget(lower, fit=True):
        program()


def test_there_is_none_if_it_saves_little():
    peak = peak_of(lambda: ready([plain_megabyte() for _ in range(8)]))
    assert peak.fit_bytes is None and "--fit" not in peak.advice


@pytest.mark.parametrize("size", [1, 1023, 1025, MIB - 1, MIB + 1, 13_456_789, (5 << 30) + 1])
def test_an_advised_size_can_be_typed_back_in(size):
    assert size <= rounded_up(size) == parse_bytes(format_bytes(rounded_up(size))) <= 1.1 * size


def test_a_recording_of_a_fitted_run_opens_whole():
    shown = command("show", "--json", ROOT / "tests/samples/recording-2-stacks-fitted.jsonl")
    peak = json.loads(shown.stdout)["peak"]
    assert peak["fit_bytes"] < peak["bytes"] < peak["fitted"]["plain_bytes"]


SCRIPT = """
import mlx.core as mx
def loss(x):
    for _ in range(40):
        x = mx.sin(x) * mx.random.bernoulli(0.9, x.shape)
    return x.sum()
mx.random.seed(0)
print([mx.grad(loss)(mx.linspace(0, 1, 1 << 16)).sum().item() for _ in range(2)])
"""


def test_the_advised_command_gives_the_same_output_and_a_recording_says_so(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    plain = pyarray("run", "train.py", cwd=tmp_path)
    advised = re.search(r'pyarray (run --fit --budget "(.+)").*for (\d\.\d)x', plain.stderr)
    arguments = [*shlex.split(advised[1]), "--json", "-o", "run.jsonl", "train.py"]
    fitted = pyarray(*arguments, cwd=tmp_path)
    peak = json.loads(fitted.stderr)["peak"]
    assert fitted.stdout == plain.stdout and peak["bytes"] <= parse_bytes(advised[2])
    assert peak["fitted"]["evaluations"] == 2
    assert peak["fitted"]["work"] == pytest.approx(float(advised[3]), abs=0.06)
    assert json.loads(command("show", "--json", tmp_path / "run.jsonl").stdout)["peak"] == peak


def test_with_no_size_it_is_the_configured_budget(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "pyarray.config.json").write_text(
        '{"device_memory": "12 MiB", "memory_fill_ratio": 0.5}'
    )
    peak = json.loads(pyarray("run", "--fit", "--json", "train.py", cwd=tmp_path).stderr)["peak"]
    assert peak["bytes"] <= 6 * MIB < peak["fitted"]["plain_bytes"]
