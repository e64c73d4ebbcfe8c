"""A soft budget, the budget with no size, and what a report says of either."""

import gc
import json
import os
import re

import mlx.core as mx
import numpy as np
import pytest
from structlog.testing import capture_logs
from support.memory import MIB, about, active, bits, plain_megabyte, ready
from support.planning import BLOCK, chain, sines
from support.processes import ROOT, command, pyarray

import pyarray as pa
from pyarray._base.text import format_bytes
from pyarray._probe import probe

KINDS = [{}, {"fit": True}, {"chunk": True}]


def report_of(run, size, **options):
    mx.reset_peak_memory()
    with capture_logs(), pa.record() as recording, pa.budget(size, **options):
        run()
    return recording.report


@pytest.mark.parametrize("options", KINDS)
def test_it_never_raises_and_leaves_mlxs_limit_alone(options):
    kept, limit = [plain_megabyte(), plain_megabyte()], mx.get_memory_limit()
    expected = bits(chain()[0])
    with capture_logs() as logs, pa.budget("1 MiB", soft=True, **options):
        assert len(logs) == 1
        kept += [mx.array(np.ones(MIB, np.float32)), plain_megabyte()]
        assert bits(chain()[0]) == expected
        assert mx.grad(lambda x: ready(sines(x)).sum())(mx.ones(BLOCK)).shape == (BLOCK,)
        assert (
            pa.map_batches(lambda rows: mx.tile(rows, 1000), np.ones((30, 300), np.float32)).size
            == 9e6
        )
        assert mx.get_memory_limit() == limit
    assert {event["event"] for event in logs if event["log_level"] != "debug"} == {"pyarray.peak"}


def test_it_warns_when_it_first_goes_over_and_then_only_as_that_grows():
    kept = []
    mx.reset_peak_memory()
    with capture_logs() as logs, pa.budget(active() + 4 * MIB + 4096, soft=True):
        kept += [plain_megabyte() for _ in range(4)]
        assert logs == []
        kept.append(ready(mx.arange(4096)))
        assert [event["over_bytes"] for event in logs] == [about(12 << 10)]
        for _ in range(20):
            kept[-1].max().item()
        assert len(logs) == 1
        kept += [plain_megabyte() for _ in range(100)]
    assert 5 < len(logs) < 25 and logs[-1]["over_bytes"] > 75 * MIB


def test_what_cannot_fit_runs_by_its_lowest_plan_and_changes_nothing_for_the_next():
    large, small = chain(400)[0], chain()[0]
    before, lowest = active(), pa.estimate(large, fit=True).bytes
    mx.reset_peak_memory()
    with capture_logs(), pa.budget(before + 8 * BLOCK, fit=True, soft=True) as guard:
        mx.eval(large)
        assert guard.bytes < mx.get_peak_memory() <= before + lowest
        mx.reset_peak_memory()
        mx.eval(small)
        assert mx.get_peak_memory() <= guard.bytes


@pytest.mark.parametrize(("held", "is_planned"), [(8, True), (256, False)])
def test_a_plan_has_to_take_a_tenth_off_the_peak(held, is_planned):
    weights = ready(mx.contiguous(mx.zeros(held * MIB // 4)))
    report = report_of(lambda: mx.eval(chain()[0]), "4 MiB", fit=True, soft=True)
    assert bool(report.peak.fitted) == is_planned and report.peak.bytes > weights.nbytes


def test_over_it_by_its_weights_a_step_pays_for_no_collection_and_no_wait():
    weights, collections = [plain_megabyte() for _ in range(8)], []
    with capture_logs(), pa.budget("4 MiB", fit=True, soft=True):
        gc.disable()
        gc.callbacks.append(note := lambda *_: collections.append(1))
        try:
            for _ in range(10):
                mx.async_eval(mx.sin(weights[0][:1000]))
                assert probe.in_flight()
        finally:
            gc.callbacks.remove(note)
            gc.enable()
    assert collections == []


@pytest.mark.parametrize("options", KINDS)
def test_eviction_still_aims_at_the_size_after_it_was_exceeded(options):
    def evict(needed):
        del cache[: -(-needed // MIB)]

    cache, limit = [], active() + 4 * MIB + MIB // 2
    with capture_logs(), pa.budget(limit, soft=True, on_pressure=evict, **options):
        request = [plain_megabyte() for _ in range(12)]
        assert active() > 2 * limit
        request.clear()
        for _ in range(10):
            cache.append(plain_megabyte())
        assert len(cache) == 4 and active() <= limit


def test_a_larger_budget_that_is_not_soft_still_holds():
    gradient, before = chain()[0], active()
    with capture_logs(), pa.budget(before + BLOCK, fit=True, soft=True):
        with pytest.raises(pa.MemoryBudgetError), pa.budget(before + 4 * BLOCK, strict=True):
            mx.eval(gradient)
        mx.reset_peak_memory()
        with pa.budget(before + 20 * BLOCK, strict=True):
            mx.eval(gradient)
    assert mx.get_peak_memory() <= before + 20 * BLOCK


def test_soft_and_strict_together_are_an_error():
    with pytest.raises(ValueError, match="both soft and strict"):
        pa.budget("1 GiB", soft=True, strict=True)
    result = command("run", "--soft", "--strict", __file__)
    assert result.returncode == 2 and "both soft and strict" in result.stderr


@pytest.mark.parametrize(
    ("options", "raises"),
    [
        ({}, True),
        ({"strict": True}, True),
        ({"fit": True}, False),
        ({"chunk": True}, False),
        ({"soft": True}, False),
        ({"fit": True, "strict": True}, True),
    ],
)
def test_with_no_size_it_is_the_configured_budget_and_fit_is_soft(monkeypatch, options, raises):
    monkeypatch.setenv("PYARRAY_DEVICE_MEMORY", "10 MiB")
    try:
        with capture_logs(), pa.budget(**options) as guard:
            mx.eval(large := mx.arange(4 * MIB))
    except pa.MemoryBudgetError:
        large = None
    assert guard.bytes == 9 * MIB and (large is None) == raises
    with pa.configure(device_memory="1000 MiB"):
        assert pa.budget(**options).bytes == 900 * MIB


@pytest.mark.parametrize("options", [{}, {"strict": True}, {"fit": True}, {"soft": True}])
def test_no_budget_raises_a_limit_that_the_program_lowered(options):
    original = mx.get_memory_limit()
    try:
        with pa.budget("1 GiB", **options):
            mx.set_memory_limit(8 * MIB)
            mx.eval(mx.ones(4) + 1)
            pa.map_batches(mx.sin, mx.ones((4, 4)))
            with pa.budget("512 MiB"):
                assert mx.get_memory_limit() == 8 * MIB
        assert mx.get_memory_limit() == 8 * MIB
    finally:
        mx.set_memory_limit(original)


def test_the_report_says_that_nothing_needed_a_plan_only_if_so():
    roomy = report_of(lambda: mx.eval(chain()[0]), "1 GiB", fit=True, soft=True)
    assert roomy.notes == ["Nothing needed a plan to keep within the soft budget of 1.0 GiB."]
    tight = report_of(lambda: mx.eval(chain()[0]), "5 MiB", fit=True)
    assert tight.notes == ["Memory kept within the budget of 5.0 MiB."]
    assert (tight.budget.bytes, tight.budget.soft, tight.budget.over_bytes) == (5 * MIB, False, 0)


def test_the_report_says_how_far_it_was_exceeded_and_by_what():
    def hold():
        history = []
        for _ in range(12):
            history.append(plain_megabyte())

    held = report_of(hold, "4 MiB", fit=True, soft=True)
    spike = report_of(lambda: mx.arange(4 * MIB).max().item(), "4 MiB", fit=True, soft=True)
    for report, cause, part in ((held, "held", "history[*]"), (spike, "allocated", "Arange")):
        over = report.peak.bytes - 4 * MIB
        assert (report.budget.over_bytes, report.budget.over_by) == (over, cause)
        assert f"soft budget of 4.0 MiB by {format_bytes(over)}" in repr(report)
        assert part in report.notes[-1] and report.peak.fit_bytes >= report.peak.bytes
        assert "the whole run meets" in report.peak.advice


def test_a_peak_from_before_the_budget_does_not_count_against_it():
    mx.reset_peak_memory()
    with pa.record() as recording:
        mx.arange(4 * MIB).max().item()
        with pa.budget(active() + 4 * MIB, fit=True, soft=True):
            mx.arange(MIB // 4).max().item()
    assert recording.report.budget.over_bytes == 0 and recording.report.peak.fit_bytes is None


def test_a_refusal_names_a_cache_of_lazy_slices_and_is_logged_only_if_structlog_is_configured(
    capsys,
):
    small, cache = [ready(mx.arange(100 * n)) for n in range(1, 7)], []
    with pytest.raises(pa.MemoryBudgetError) as caught, pa.budget("8 MiB", fit=True):
        for _ in range(16):
            cache.append(mx.contiguous(plain_megabyte()[: len(small)]))
    first = str(caught.value).partition("The largest holders:\n")[2].splitlines()[0]
    assert re.search(r"7\.0 MiB .* cache\[\*\]", first) and "--soft" in str(caught.value)
    assert capsys.readouterr() == ("", "")
    with pa.budget("1 MiB", soft=True):
        assert "pyarray.peak" in capsys.readouterr().err


SCRIPT = """
import mlx.core as mx
def loss(x):
    for _ in range(20):
        x = mx.sin(x)
    return x.sum()
mx.eval(weights := mx.linspace(0, 1, 1 << 16))
print([mx.grad(loss)(mx.tile(weights, n)).sum().item() for n in (1, 3, 2)])
"""


@pytest.mark.once
def test_the_report_of_a_refusal_is_about_it_and_its_advice_takes_one_more_launch(tmp_path):
    def run(*options):
        return pyarray("run", *options, "-o", "run.jsonl", "job.py", cwd=tmp_path)

    (tmp_path / "job.py").write_text(SCRIPT)
    refused = run("--fit", "--budget", "1 MiB")
    assert refused.returncode == 1 and refused.stderr.count("The largest holders") == 1
    report = refused.stderr[refused.stderr.rindex("pyarray: ") :]
    assert "refused an evaluation at job.py:8" in report and "With --soft" in report
    assert "Peak" not in report and report.count("advice") == 1
    assert command("show", tmp_path / "run.jsonl").stdout.strip() in report

    soft = run("--fit", "--soft", "--budget", "1 MiB")
    assert soft.returncode == 0 and "over the soft budget of 1.0 MiB" in soft.stderr
    advised = run("--json", "--fit", "--budget", re.search('--budget "(.+?)"', soft.stderr)[1])
    report = json.loads(advised.stderr)
    assert (advised.returncode, advised.stdout) == (0, soft.stdout)
    assert report["budget"]["over_bytes"] == 0 and report["refusal"] is None


@pytest.mark.once
@pytest.mark.parametrize(("options", "status"), [("--fit", 0), ("--strict", 1)])
def test_with_no_size_the_command_uses_the_configured_budget(tmp_path, options, status):
    (tmp_path / "job.py").write_text(SCRIPT)
    env = os.environ | {"PYARRAY_DEVICE_MEMORY": "1 MiB"}
    result = pyarray("run", options, "job.py", cwd=tmp_path, env=env)
    assert result.returncode == status and "budget of 921.6 KiB" in result.stderr


def test_with_no_compiler_the_program_is_not_started(tmp_path):
    (tmp_path / "job.py").write_text("print('started')")
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "CXX": "no-such-compiler"}
    result = pyarray("run", "--fit", "job.py", cwd=tmp_path, env=env)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "needs a C++ compiler" in result.stderr


@pytest.mark.parametrize("size", ["-1GiB", "", "1 lot", "lots"])
def test_a_bad_size_is_not_blamed_on_the_program(size):
    result = command("run", "--budget", size, __file__)
    assert result.returncode == 2 and "a size" in result.stderr


def test_a_size_may_start_with_its_point():
    assert pa.budget(".5GiB").bytes == 512 * MIB


def test_a_recording_with_a_budget_and_a_refusal_opens_whole():
    sample = ROOT / "tests/samples/recording-2-stacks-budget.jsonl"
    report = json.loads(command("show", "--json", sample).stdout)
    assert report["budget"]["soft"] and report["budget"]["over_by"] == "allocated"
    assert report["budget"]["bytes"] + report["budget"]["over_bytes"] == report["peak"]["bytes"]
    assert report["refusal"]["temporaries"][0]["bytes"] == 16 * MIB
