import asyncio
import functools
import itertools
import random
import sys
import threading
import types

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from support.gpt2 import KV_CACHE_BYTES, LANGUAGE_MODEL
from support.memory import MIB, about, active, plain_megabyte
from support.processes import python
from support.threads import inside_an_evaluation

import pyarray as pa
from pyarray._arrays.graph import buffer_size


def summary(report):
    return [(finding.kind, finding.holder) for finding in report.findings]


def two_leaks():
    state = types.SimpleNamespace(history=[], total=mx.array(0.0))

    def step():
        state.history += [plain_megabyte(), plain_megabyte()]
        state.total = state.total + plain_megabyte().sum()

    return state, step


def test_two_leaks_are_two_findings_largest_first():
    state, step = two_leaks()
    report = pa.find_leaks(step)
    assert summary(report) == [
        ("growing_container", "state.history[*]"),
        ("pending_graph", "state.total"),
    ]
    assert [f.bytes_per_step for f in report.findings] == [about(2 * MIB), about(MIB)]
    assert len(state.history) == 2 * 20
    assert buffer_size(state.total) is None
    assert "pending_graph  +1.0 MiB a step, still growing after 16 steps" in str(report)
    assert "fix      evaluate it each step: mx.eval(state.total)" in str(report)


def test_two_containers_of_one_object_are_two_findings():
    logs = {"train": [], "test": []}

    def step():
        for log in logs.values():
            log.append(plain_megabyte())

    assert {f.holder for f in pa.find_leaks(step).findings} == {
        "logs['train'][*]",
        "logs['test'][*]",
    }


def test_ignore_takes_kinds_paths_and_holders():
    state, step = two_leaks()

    def left(ignore):
        return [f.kind for f in pa.find_leaks(step, steps=4, warmup=0, ignore=ignore).findings]

    assert left(pa.LeakKind.PENDING_GRAPH) == left("total") == ["growing_container"]
    assert left(["state.history"]) == left([state.history]) == ["pending_graph"]
    assert left("state.*") == []
    assert len(left("hist")) == 2


def test_ignore_need_not_name_a_nameless_link():
    table, keys = functools.cache(plain_megabyte), itertools.count(0.5)
    (finding,) = pa.find_leaks(lambda: table(next(keys)), steps=4).findings
    assert finding.holder == "table -> dict[*]" and finding.matches(["table[*]"])


def test_a_step_can_be_a_method_or_a_partial():
    class Server:
        def serve(self, log):
            log.append(plain_megabyte())
            self.last = plain_megabyte()

    report = pa.find_leaks(functools.partial(Server().serve, []))
    assert summary(report) == [("growing_container", "log[*]")]


def test_healthy_ups_and_downs_are_not_findings():
    sizes, turns = random.Random(0), itertools.count()
    state = types.SimpleNamespace(window=[], filling=[], late=None)

    def step():
        turn = next(turns)
        state.batch = plain_megabyte()[: sizes.randrange(1, 1 << 18)] * 2
        state.window = [*state.window, plain_megabyte()][: turn % 6]
        state.filling = [*state.filling, plain_megabyte()][-8:]
        state.late = plain_megabyte() if turn == 10 else state.late
        mx.eval(state.batch)
        mx.clear_cache()

    assert summary(pa.find_leaks(step)) == []


def test_a_pending_graph_is_found_while_a_thread_makes_it_unreadable():
    state = types.SimpleNamespace(total=mx.array(0.0), merely_lazy=mx.zeros(4))

    def step():
        state.total = state.total + plain_megabyte().sum()

    with pa.budget("1 GiB"), inside_an_evaluation():  # The budget has the probe see it begin.
        report = pa.find_leaks(step)
    assert summary(report) == [("pending_graph", "state.total")]
    assert "left out" in str(report)


def test_bad_arguments_are_explained():
    with pytest.raises(TypeError, match="function of no arguments"):
        pa.find_leaks(None)
    with pytest.raises(ValueError, match="steps must be a whole number, 3 or more"):
        pa.find_leaks(int, steps=1)
    with pytest.raises(TypeError, match="none of its work ran"):
        pa.find_leaks(lambda: asyncio.sleep(0))


def test_a_tracer_gets_its_events_and_is_put_back_even_after_an_error():
    lines, turns = [], itertools.count()

    def tracer(frame, event, arg):
        if frame.f_code is step.__code__:
            if event == "line":
                lines.append(frame.f_lineno)
            return tracer

    def step():
        1 / (10 - next(turns))

    previous = sys.gettrace(), threading.gettrace()
    sys.settrace(tracer)
    try:
        with pytest.raises(ZeroDivisionError):
            pa.find_leaks(step)
        assert (sys.gettrace(), threading.gettrace()) == (tracer, previous[1])
    finally:
        sys.settrace(previous[0])
    assert len(lines) == 11


def test_coverage_sees_every_line_and_we_still_see_the_site(tmp_path):
    pytest.importorskip("coverage")
    (tmp_path / "job.py").write_text(
        "import mlx.core as mx, pyarray as pa\n"
        "kept = []\n"
        "def step():\n"
        "    kept.append(mx.arange(100_000))\n"
        "    if len(kept) == 12:\n"
        "        kept.reverse()\n"
        "    mx.eval(kept)\n"
        "site = pa.find_leaks(step).findings[0].site\n"
        "print(site)\n"
    )
    result = python("-m", "coverage", "run", "--include=job.py", "job.py", cwd=tmp_path)
    assert (result.stdout, result.stderr) == ("job.py:4\n", "")
    assert python("-m", "coverage", "report", "--format=total", cwd=tmp_path).stdout == "100\n"


def training(compiled, evaluate_total):
    mx.random.seed(0)
    model = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Dropout(), nn.Linear(256, 1))
    optimizer, metrics = optim.AdamW(1e-3), {"total": mx.array(0.0)}
    state = [model.state, optimizer.state, mx.random.state]

    def update(x):
        loss, grads = nn.value_and_grad(model, lambda: model(x).square().mean())()
        optimizer.update(model, grads)
        return loss

    update = mx.compile(update, inputs=state, outputs=state) if compiled else update

    def step():
        loss = update(mx.random.normal((64, 32)))
        metrics["total"] = metrics["total"] + loss
        mx.eval(state, metrics if evaluate_total else None)

    return step, metrics


@pytest.mark.parametrize("compiled", [False, True])
def test_a_training_loop(compiled):
    step, watched = training(compiled, evaluate_total=True)
    assert summary(pa.find_leaks(step)) == []
    step, unwatched = training(compiled, evaluate_total=False)
    for _ in range(20):
        step()
    assert watched["total"].item() == unwatched["total"].item()
    assert summary(pa.find_leaks(step)) == [("pending_graph", "metrics['total']")]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("clean", [False, True])
@pytest.mark.once
def test_a_recorded_training_loop(compiled, clean):
    with pa.record() as recording:
        step, _ = training(compiled, evaluate_total=clean)
        for _ in range(600):
            step()
    assert [f.kind for f in recording.report.findings] == ([] if clean else ["pending_graph"])


@pytest.mark.model
def test_a_language_model_with_and_without_a_kept_prompt_cache():
    from mlx_lm import generate, load
    from mlx_lm.models.cache import make_prompt_cache

    model, tokenizer = load(LANGUAGE_MODEL)
    caches, prompts = [], itertools.cycle(["Hi", "Name a fruit", "Why is"])

    def request(keep):
        cache = make_prompt_cache(model)
        if keep:
            caches.append(cache)
        generate(model, tokenizer, next(prompts), max_tokens=1, prompt_cache=cache)

    assert summary(pa.find_leaks(lambda: request(False), steps=6, warmup=1)) == []
    (finding,) = pa.find_leaks(lambda: request(True), steps=4, warmup=1).findings
    assert finding.kind == "growing_container"
    assert finding.holder.endswith("caches[*][*]")
    assert finding.bytes_per_step == pytest.approx(KV_CACHE_BYTES, rel=0.05)
    assert finding.site.startswith("mlx_lm/models/cache.py:")
    assert ", called from " in finding.site and "test_find_leaks.py:" in finding.site


def test_compact_evaluates_and_tightens_in_place():
    holder = types.SimpleNamespace(row=plain_megabyte(3.0)[None, :2], total=plain_megabyte().sum())
    row, before = holder.row, active()
    pa.pin(holder)
    result = pa.compact(holder, None)
    assert before - active() == result.released_bytes == about(2 * MIB)
    assert "1 compacted" in repr(result) and buffer_size(row) is not None
    assert (holder.row is row, type(row), row.tolist()) == (True, mx.array, [[3, 3]])
    assert (len(result.freed), buffer_size(holder.total) is None) == (1, False)


def test_compact_leaves_views_that_use_their_buffer_between_them():
    parts = plain_megabyte().split(8)
    assert pa.compact(parts).freed == ()


def test_compact_skips_what_is_unsafe():
    row = plain_megabyte(3.0)[:2]
    view = np.asarray(row)
    assert "view" in pa.compact(row).skipped[0].reason
    assert (plain_megabyte(9.0)[0].item(), view[0]) == (9, 3)

    def loss(x):
        assert "transform" in pa.compact(x).skipped[0].reason
        return x.sum()

    assert mx.grad(loss)(row).tolist() == [1, 1]
