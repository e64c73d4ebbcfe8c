"""A program of several steps meets the budgets that its own report advises."""

import os
import random
from contextlib import nullcontext
from functools import partial

import mlx.core as mx
import pytest
from structlog.testing import capture_logs
from support.memory import MIB, active, ready
from support.processes import run_code

import pyarray as pa

SEEDS = range(int(os.environ.get("RANDOM_STEPS", "16")))


def gradient(rows, depth):
    def loss(x):
        for _ in range(depth):
            inner.append(x := mx.abs(x) * x)
        return x.sum()

    inner = []
    return mx.grad(loss)(mx.ones((rows, 64))), inner[depth // 2]


def logits(rows, depth):
    product = mx.ones((rows, 2)) @ mx.ones((2, 64 * depth))
    return product.max(-1), product


def distances(rows, depth):
    differences = mx.arange(rows)[:, None, None] - mx.arange(32 * depth).reshape(-1, 4)
    return mx.abs(differences).sum(-1).argmin(1), differences


def branches(rows, depth):
    parts = [mx.arange(rows * 64) + i for i in range(depth)]
    return sum(part * part for part in parts).max(), parts[0]


def program(seed):
    """One line evaluates graphs of several kinds and shapes, and some steps keep more."""
    choices, kept = random.Random(seed), []
    kinds = choices.sample([gradient, logits, distances, branches], choices.randint(1, 2))
    depths, sizes = choices.sample(range(3, 30), 2), choices.sample(range(100, 1000), 8)
    for _ in range(choices.randint(3, 12)):
        result, inner = choices.choice(kinds)(choices.choice(sizes), choices.choice(depths))
        if choices.random() < 0.1:
            kept.append(inner)
        del inner
        choices.choice([mx.eval, mx.eval, mx.async_eval])(result)
        if choices.random() < 0.3:
            kept.append(result)
        if choices.random() < 0.1:
            kept.clear()
        del result


def loop(seed):
    """Steps of one form and many sizes, of which the report keeps only the largest."""
    choices, kept = random.Random(seed), []
    kind, depth = choices.choice([gradient, logits, distances, branches]), choices.randint(3, 30)
    least = choices.choice([100, 700, 950])
    for _ in range(30):
        result = ready(kind(choices.randint(least, 1000), depth)[0])
        kept += [result] * (choices.random() < 0.2)
        del result


def advice_is_met(run, around=nullcontext):
    """Returns the options that were advised."""
    mx.synchronize()
    mx.reset_peak_memory()
    with pa.record() as recording, around():
        run()
    peak = recording.report.peak
    budgets = {"fit": peak.fit_bytes, "chunk": peak.chunk_bytes}
    for option, budget in budgets.items():
        if budget:
            mx.synchronize()
            mx.reset_peak_memory()
            with pa.budget(budget, **{option: True}):
                run()
            assert mx.get_peak_memory() <= budget, option
    return [option for option, budget in budgets.items() if budget]


@pytest.mark.parametrize(("run", "seeds"), [(program, SEEDS), (loop, SEEDS[::2])])
def test_random_programs_meet_their_advice(run, seeds):
    advised = [each for seed in seeds for each in advice_is_met(partial(run, seed))]
    assert min(advised.count("fit"), advised.count("chunk")) >= len(seeds) / 5, advised


@pytest.mark.parametrize("seed", [53, 88, 217])
def test_advice_allows_for_a_smaller_step_that_falls_into_larger_pieces(seed):
    assert advice_is_met(partial(loop, seed))


@pytest.mark.parametrize("option", ["fit", "chunk"])
@pytest.mark.parametrize("seed", SEEDS[::4])
def test_a_run_that_went_over_a_soft_budget_always_gets_advice_and_meets_it(seed, option):
    def soft():
        return pa.budget(active() + 1024, soft=True, **{option: True})

    with capture_logs():
        assert {"fit", option} <= set(advice_is_met(lambda: program(seed), soft))


def test_a_smaller_graph_of_a_line_can_need_more():
    def run():
        for rows, depth in ((1024, 100), (8192, 6)):
            mx.eval(gradient(rows, depth)[0])

    assert "fit" in advice_is_met(run)


@pytest.mark.parametrize("keeping", [0, 3, 9])
def test_one_step_of_many_alike_keeps_an_array(keeping):
    def run():
        kept = []
        for step in range(10):
            result, product = logits(512 + step, 8 if step == keeping else 64)
            kept += [product] * (step == keeping)
            del product
            ready(result)

    assert advice_is_met(run) == ["chunk"]


def test_a_step_that_keeps_what_the_same_graph_let_go_of_leaves_no_advice():
    def run():
        kept = []
        for step in range(4):
            result, product = logits(1024, 64)
            kept += [product] * (step == 3)
            del product
            mx.eval(result)

    assert advice_is_met(run) == []


def test_more_forms_of_graph_than_are_kept_still_count():
    def run():
        mx.eval(gradient(1024, 60)[0])
        mx.eval(mx.arange(MIB).max())  # No plan lowers it, and the others push it out.
        for depth in range(70):
            mx.eval(sum([ready(mx.arange(32768))] * (35 + depth)))

    assert "fit" in advice_is_met(run)


PLANNING = """
import re, sys, numpy as np, mlx.core as mx, pyarray as pa
def mebibytes(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) >> 10
centres, rows = mx.ones((64, 16)), np.ones((6000, 16), np.float32)
with pa.record() as recording:
    mx.eval({graph})
    mx.synchronize()
    open("/proc/self/clear_refs", "w").write("5")  # This resets the process's peak.
    before = mebibytes("VmRSS")
print(mebibytes("VmHWM") - before, recording.report.peak.chunk_bytes is not None)
"""


@pytest.mark.once
@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux's /proc")
@pytest.mark.parametrize(
    "graph",
    [
        "mx.square(mx.stack(list(map(mx.array, rows)))[:, None] - centres).sum(-1).argmin(1)",
        "mx.stack([mx.abs(centres[..., None] * mx.arange(4) + i) for i in range(2000)]).max(0)",
    ],
    ids=["evaluated rows", "pending rows"],
)
def test_planning_for_a_report_on_a_long_stack_takes_under_150_mib(graph):
    mebibytes, is_advised = run_code(PLANNING.format(graph=graph)).stdout.split()
    assert int(mebibytes) < 150 and is_advised == "True"
