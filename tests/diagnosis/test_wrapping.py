import re

import mlx.core as mx
import pytest
from support.memory import plain_megabyte
from support.processes import ROOT, command, pyarray

import pyarray as pa
from pyarray._base.wrapping import shortened, wrapped


@pytest.fixture(autouse=True)
def eighty_columns(clean_state, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def test_a_long_line_goes_on_under_its_last_column():
    line = "  fix      drop 12.0 MiB with mx.eval(a, b) or `del a`, then some-thing else"
    assert wrapped(line, "short", width=28).splitlines() == [
        "  fix      drop 12.0 MiB",
        "           with",
        "           mx.eval(a, b) or",
        "           `del a`, then",
        "           some-thing else",
        "short",
    ]


def test_a_path_is_never_broken():
    assert wrapped(f"  held by  {'a' * 90} (+1 array)").split() == [
        "held",
        "by",
        "a" * 90,
        "(+1",
        "array)",
    ]
    assert shortened("model.layers[0].weight", 15) == "model....weight"


@pytest.mark.parametrize("example", ["leaky_training", "long_prompt"])
def test_a_run_and_its_recording_fit(example, tmp_path):
    path = tmp_path / "run.jsonl"
    text = pyarray("run", "-o", path, f"examples/{example}.py", cwd=ROOT).stderr
    for shown in (text, command("show", path).stdout):
        assert "Peak" in shown and max(map(len, shown.splitlines())) <= 80
        assert not re.search(r"\d\n +(B|[KMG]iB)\b", shown)


def test_results_fit():
    before, history = pa.snapshot(), []
    report = pa.find_leaks(lambda: history.append(plain_megabyte()))
    view = memoryview(tracked := pa.track(plain_megabyte()))
    results = [report, report.findings, pa.snapshot() - before, pa.sweep(), pa.live_arrays()]
    for result in [*results, pa.estimate(mx.exp(tracked))]:
        assert max(map(len, repr(result).strip("[]").splitlines())) <= 80
    assert view.nbytes == tracked.nbytes
