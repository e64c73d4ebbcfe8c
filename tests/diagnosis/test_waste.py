"""Memory that is wasted without growing, in real programs. Each fix is applied and measured."""

import collections
import itertools

import mlx.core as mx
import mlx.nn as nn
import pytest
from support.memory import MIB, active, plain_megabyte, ready

import pyarray as pa


def report_and_level(program, fixed):
    """The program returns the memory that it took."""
    mx.clear_cache()
    mx.reset_peak_memory()
    with pa.record() as recording:
        level = program(fixed)
    return recording.report, level


@pytest.mark.parametrize("steps", [12, 60])
@pytest.mark.parametrize("is_lazy", [False, True])
def test_slices_that_keep_their_batch(steps, is_lazy):
    def program(fixed):
        recent, before = collections.deque(maxlen=12), active()
        for _ in range(steps):
            recent.append(plain_megabyte()[:32])
            recent[-1] = mx.contiguous(recent[-1]) if fixed else recent[-1]
            mx.eval(None if is_lazy and not fixed else recent[-1])
        return active() - before

    report, level = report_and_level(program, False)
    (finding,) = report.findings
    assert finding.kind == "oversized_view" and "mx.contiguous() and mx.eval()" in finding.fix
    report, less = report_and_level(program, True)
    assert not report.findings and level - less == pytest.approx(finding.bytes, rel=0.1)


def test_a_view_that_each_step_makes_anew_is_no_waste():
    with pa.record() as recording:
        for _ in range(30):
            last = ready(mx.arange(MIB)[-1:])
    assert not recording.report.findings and last.size


@pytest.fixture
def roomy_cache():
    limit = mx.set_cache_limit(1 << 30)
    yield
    mx.set_cache_limit(limit)


def test_a_buffer_cache_full_of_earlier_models(roomy_cache):
    def program(fixed):
        for rows, requests in ((1024, 4), (1536, 4), (2048, 4), (2560, 100)):
            model = None
            mx.clear_cache() if fixed else None
            model = ready(nn.Embedding(rows, 1024))
            for _ in range(requests):
                ready(model(mx.array([0])))
        return mx.get_cache_memory()

    report, level = report_and_level(program, False)
    (finding,) = report.findings
    assert finding.kind == "buffer_cache" and "mx.clear_cache()" in finding.fix
    report, less = report_and_level(program, True)
    assert not report.findings and level - less == pytest.approx(finding.bytes, rel=0.01)


def growing_sizes():
    for length in range(100_000, 900_000, 20_000):
        mx.arange(length).cumsum().max().item()


@pytest.mark.parametrize(("mib", "findings"), [(8, 0), (32, 0), (128, 0), (4096, 1)])
def test_a_small_limit_that_the_program_sets_ends_the_cache_finding(roomy_cache, mib, findings):
    def program(_):
        mx.set_cache_limit(mib * MIB)
        growing_sizes()

    assert len(report_and_level(program, False)[0].findings) == findings


def test_a_small_limit_from_before_the_watching_counts_too(roomy_cache):
    mx.set_cache_limit(16 * MIB)
    assert report_and_level(lambda _: growing_sizes(), False)[0].findings == []
    mx.set_cache_limit(100 * MIB)
    lengths = itertools.count(100_000, 20_000)
    assert pa.find_leaks(lambda: mx.eval(mx.arange(next(lengths)))).findings == []


def test_a_module_that_outgrows_one_array_is_no_earlier_model(roomy_cache):
    def program(_):
        model = ready(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
        for length in range(100_000, 900_000, 20_000):
            model.positions = ready(mx.arange(length))

    (finding,) = report_and_level(program, False)[0].findings
    assert finding.fix.startswith("allocate once")


def test_what_one_peak_left_in_the_cache_is_no_waste(roomy_cache):
    def program(_):
        for size in [8 * MIB] + [1] * 50:
            ready(mx.arange(size).sum())

    assert report_and_level(program, False)[0].findings == []


def test_a_model_that_mixes_the_two_halves_is_a_note():
    def program(fixed):
        model = nn.Sequential(nn.RMSNorm(512), nn.Linear(512, 512))
        model.set_dtype(mx.bfloat16)
        model.layers[0].weight = mx.ones(512, mx.float16)
        model.set_dtype(mx.bfloat16) if fixed else None
        return ready(model(mx.ones((64, 512), mx.bfloat16))).nbytes

    report, level = report_and_level(program, False)
    (note,) = report.notes
    assert "model.layers[*].weight, made at" in note and "is float16" in note
    assert f"test_waste.py:{program.__code__.co_firstlineno + 3}" in note and not report.findings
    report, less = report_and_level(program, True)
    assert (report.notes, 2 * less) == ([], level)
