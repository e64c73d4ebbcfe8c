"""Failed unloads, and other memory that is never used again."""

import asyncio
import functools
import gc
import threading
import types

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from support.memory import MIB, about, active, plain_megabyte, ready
from support.processes import command

import pyarray as pa
from pyarray._inspection.sampler import Sampler


def load():
    return ready(nn.Sequential(nn.Linear(512, 512, bias=False), nn.Linear(512, 512, bias=False)))


def serve(model, requests=3):
    for _ in range(requests):
        model(mx.ones(512)).sum().item()


def unload():
    gc.collect()
    mx.clear_cache()


def idle_in(program, *arguments, **options):
    with pa.record(**options) as recording:
        program(*arguments)
    # What earlier tests left alive has no line.
    return [held for held in recording.report.idle if held.site], recording.report


def closure(engine):
    model = engine.model
    serve(function := mx.compile(lambda x: model(x)))
    return function


def trace(engine):
    serve(function := mx.compile(lambda x: engine.model(x)))
    return function


def error(engine):
    def fail(model):
        raise ValueError

    try:
        fail(engine.model)
    except ValueError as caught:
        return caught


KEEPERS = {
    "adapter": (lambda engine: types.SimpleNamespace(inner=engine.model), "engine.kept.inner"),
    "lazy result": (lambda engine: engine.model(mx.ones(512)), "engine.kept"),
    "closure": (closure, "engine.kept -> <lambda>() -> model"),
    "trace": (trace, "engine.kept"),
    "exception": (error, "fail() -> model"),
}


@pytest.mark.once
@pytest.mark.parametrize(("keep", "holder"), KEEPERS.values(), ids=KEEPERS)
def test_an_unload_that_is_the_last_thing_main_does(keep, holder):
    def main(fixed):
        engine = types.SimpleNamespace(model=load())
        serve(engine.model)
        engine.kept = keep(engine)
        engine.model, engine.kept = None, None if fixed else engine.kept
        unload()

    (held,), report = idle_in(main, False)
    assert holder in held.holder and held.bytes == about(2 * MIB) and not report.findings
    assert held.holder in str(report).partition("Peak")[0]
    assert idle_in(main, True)[0] == []


def test_it_has_the_line_of_the_weights_and_is_stored(tmp_path):
    cached = functools.lru_cache(load)

    def main():
        serve(cached())
        gc.collect()

    (held,), report = idle_in(main, path=tmp_path / "run.jsonl")
    assert held.site.endswith(f"test_idle.py:{load.__code__.co_firstlineno + 1}")
    assert held.arrays == 2 and command("show", tmp_path / "run.jsonl").stdout == f"{report}\n"
    cached.cache_clear()
    assert idle_in(main, ignore="cached")[0] == []


@pytest.mark.once
def test_a_model_in_an_old_cycle_needs_the_collector():
    def main(collect):
        engine = types.SimpleNamespace(model=load())
        engine.owner = engine
        gc.collect(1)
        serve(engine.model)
        del engine
        gc.collect() if collect else mx.clear_cache()

    (held,), _ = idle_in(main, False)
    assert held.holder == "<cycle> -> SimpleNamespace.model" and "gc.collect()" in held.fix
    assert idle_in(main, True)[0] == []


@pytest.mark.interpreter
@pytest.mark.native
def test_an_unload_that_fails_after_many_that_worked():
    """By then, Python has specialized the call of `gc.collect`."""

    def main():
        kept = []
        for turn in range(40):
            model = ready(nn.Linear(512, 1024, bias=False))
            kept += [model] * (turn == 39)
            del model
            mx.synchronize()  # On Metal, the counter can lag.
            gc.collect(0)

    (held,), _ = idle_in(main)
    assert held.holder.endswith("kept[*].weight")


def test_an_earlier_model_beside_one_in_use_needs_no_call():
    def main(fixed):
        models = {}
        for name in ("model-1", "model-2"):
            models.clear() if fixed else None
            models[name] = load()
            serve(models[name], 20)

    (held,), _ = idle_in(main, False)
    assert (held.holder, held.bytes) == ("main() -> models[*]", 2 * MIB)
    assert idle_in(main, True)[0] == []


@pytest.mark.interpreter
def test_orphaned_tasks_share_a_row_under_a_path_that_exists():
    class Engine:
        async def loop(self):
            await asyncio.sleep(3600)

    async def main():
        for _ in range(4):
            engine = Engine()
            engine.model, engine.task = load(), asyncio.create_task(engine.loop())
            await asyncio.sleep(0)
        del engine
        unload()

    (held,), _ = idle_in(lambda: asyncio.run(main()))
    assert (held.holder, held.bytes) == ("task * -> Engine.loop() -> self.model", 8 * MIB)


def test_clearing_the_cache_at_every_step_is_no_unload_and_takes_few_samples(monkeypatch):
    def main(clear):
        model = load()
        data = [plain_megabyte() for _ in range(4)]
        for step in range(60):
            serve(model, 1)
            data[step % 4].sum().item()
            clear()

    samples, take = [], Sampler.take
    monkeypatch.setattr(Sampler, "take", lambda *a, **k: samples.append(1) or take(*a, **k))
    idle_in(main, lambda: None)
    without = len(samples)
    assert idle_in(main, mx.clear_cache)[0] == []
    assert len(samples) - without <= without + 8


def test_what_is_used_unseen_or_still_gains_entries_is_not_idle():
    def main():
        recent, model = {}, load()
        forward = mx.compile(lambda x: model(x))
        for step in range(30):
            serve(forward, 1)
            recent[step] = plain_megabyte()
            recent.pop(step - 20, None)

    assert idle_in(main)[0] == []


def suspended(engine):
    def stream(model):
        yield
        yield model

    next(generator := stream(engine.model))
    return generator


def view(engine):
    return np.array(
        ready(mx.concatenate([layer.weight for layer in engine.model.layers])), copy=False
    )


def keep_the_text(engine):
    engine.kept = str(engine.kept)


FIXES = {
    "drop this reference": (lambda engine: [engine.model], lambda engine: delattr(engine, "kept")),
    "close the generator or task that runs stream()": (suspended, lambda e: e.kept.close()),
    "keep the error's text": (error, keep_the_text),
    "drop this compiled function": (trace, lambda engine: delattr(engine, "kept")),
    "drop the NumPy view": (view, lambda engine: setattr(engine, "kept", engine.kept.copy())),
}


@pytest.mark.once
@pytest.mark.parametrize(("words", "case"), FIXES.items(), ids=FIXES)
def test_an_idle_row_has_a_fix_that_gives_the_memory_back(words, case, tmp_path):
    def main(fixed):
        engine = types.SimpleNamespace(model=load())
        serve(engine.model)
        engine.kept, engine.model = case[0](engine), None
        case[1](engine) if fixed else None
        unload()
        left.append(active() - before)

    before, left = active(), []
    (held,), report = idle_in(main, False, path=tmp_path / "run.jsonl")
    assert words in held.fix and held.fix in command("show", tmp_path / "run.jsonl").stdout
    assert not any(other in held.fix for other in FIXES if other != words)
    assert "half precision" not in str(report)
    assert idle_in(main, True)[0] == [] and left == [about(2 * MIB), about(0)]


def test_a_thread_that_waits_with_a_model_is_told_to_let_go():
    def work(fixed):
        serve(model := load())
        if fixed:
            del model
        served.set()
        finished.wait()

    def main(fixed):
        served.clear(), finished.clear()
        (thread := threading.Thread(target=work, args=[fixed])).start()
        served.wait()
        unload()
        finished.set()
        thread.join()

    served, finished = threading.Event(), threading.Event()
    (held,), _ = idle_in(main, False)
    assert "have that thread let go" in held.fix and idle_in(main, True)[0] == []


def test_a_long_peak_takes_no_line_from_the_idle_rows(monkeypatch):
    def main():
        first, second, third = load(), load(), load()
        serve(lambda x: first(second(third(x))))
        ready([mx.sort(mx.arange(MIB + i)).sum() for i in range(8)])
        unload()

    monkeypatch.setenv("COLUMNS", "60")
    before_the_peak = str(idle_in(main)[1]).partition("Peak")[0]
    assert all(f"-> {name}" in before_the_peak for name in ("first", "second", "third"))


class Experts(nn.Module):
    """It reads an expert when that is first needed, and keeps the latest few."""

    def __init__(self, make):
        super().__init__()
        self.router, self.kept, self.make = nn.Linear(512, 1), {}, make

    def __call__(self, x, expert):
        if expert not in self.kept:
            self.kept[expert] = self.make()
        for old in list(self.kept)[:-6]:
            del self.kept[old]
        found = self.kept[expert]
        return self.router(found(x) if callable(found) else x @ found)


@pytest.mark.parametrize("make", [lambda: mx.ones((512, 512)), lambda: nn.Linear(512, 512)])
@pytest.mark.parametrize("is_unloaded", [False, True])
def test_a_bounded_cache_in_a_model_is_idle_only_with_that_model(make, is_unloaded):
    def main():
        model = Experts(make)
        for expert in [*range(8), *[7] * 24]:
            model(mx.ones(512), expert).item()
        unload() if is_unloaded else model(mx.ones(512), 7).item()

    idle, report = idle_in(main)
    assert bool(idle) == is_unloaded and (is_unloaded or "drop" not in report.peak.advice)
