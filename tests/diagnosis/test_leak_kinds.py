import collections
import gc
import inspect

import mlx.core as mx
import pytest
from support import leak_cases

import pyarray as pa

# Their holders are frames, tracebacks and threads, which each Python lays out in its own way.
OF_THE_INTERPRETER = {"held_exception", "suspended_frame", "idle_thread", "reference_cycle"}
cases = pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if kind in OF_THE_INTERPRETER else [pytest.mark.once])
        for name, (_, kind, _) in leak_cases.CASES.items()
    ],
)
pytestmark = pytest.mark.filterwarnings("ignore:Attempting to work in a virtualenv")


def check(name, findings):
    build, kind, holder = leak_cases.CASES[name]
    assert [finding["kind"] for finding in findings] == [kind]
    assert holder in findings[0]["holder"] if holder else findings[0]["holder"] is None
    lines, first = inspect.getsourcelines(build)
    for number, line in enumerate(lines, first):
        if line.endswith("# here\n"):
            assert findings[0]["site"].endswith(f"leak_cases.py:{number}")


def findings_of(name, fixed):
    with leak_cases.cleanup:
        step = leak_cases.CASES[name][0](fixed)
        gc.collect()
        mx.reset_peak_memory()
        return pa.find_leaks(step).findings


def report_of_a_recording(name, fixed):
    with leak_cases.cleanup:
        gc.collect()
        mx.clear_cache()
        mx.reset_peak_memory()
        with pa.record() as recording:
            step = leak_cases.CASES[name][0](fixed)
            for _ in range(leak_cases.RECORDED_STEPS):
                step()
    return recording.report


def test_every_kind_has_two_cases():
    counts = collections.Counter(kind for _, kind, _ in leak_cases.CASES.values())
    assert all(counts[kind] >= 2 for kind in pa.LeakKind)


@cases
@pytest.mark.interpreter
def test_find_leaks_names_the_kind_the_holder_and_the_line(name):
    check(name, findings_of(name, fixed=False))


@cases
@pytest.mark.once
def test_find_leaks_passes_the_fix(name):
    assert findings_of(name, fixed=True) == []


@cases
def test_a_recording_names_the_same(name):
    report = report_of_a_recording(name, fixed=False)
    if name == "one_array_that_is_concatenated":  # Each step reads it, as it would a KV cache.
        assert "store['frames'] grew by 6.0 MiB and is in use." in report.notes[0]
        assert "growing_container" not in [finding.kind for finding in report.findings]
    else:
        check(name, report.findings)


@cases
@pytest.mark.once
def test_a_recording_passes_the_fix(name):
    assert report_of_a_recording(name, fixed=True).findings == []
