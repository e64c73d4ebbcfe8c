import dataclasses
import platform
import re
from contextlib import nullcontext

import mlx.core as mx
import pytest
from support.backend import ON_GPU
from support.memory import MIB
from support.processes import pyarray, with_python_path

import pyarray as pa
from pyarray._commands.doctor import checks, ratios

pytestmark = pytest.mark.once


def test_version_names_pyarray_mlx_and_python():
    expected = rf"pyarray [\d.]+, MLX {mx.__version__}, Python {platform.python_version()}\n"
    assert re.fullmatch(expected, pyarray("--version").stdout)


def test_every_check_passes_here():
    result = pyarray("doctor")
    assert result.returncode == 0, result.stdout
    assert mx.__version__ in result.stdout and mx.default_device().type.name in result.stdout
    assert len(re.findall("^ok ", result.stdout, re.MULTILINE)) >= 7
    found = dict(re.findall(r"^.{8}(\S.*?) +(\d+\.\d\d)x ", result.stdout, re.MULTILINE))
    wanted = {"attention", "attention's gradient", "cross entropy", "quantized matmul"}
    wanted |= {"convolution", "short quantized prompt", "FFT", "attention in decoding"}
    assert found.keys() >= wanted
    assert ON_GPU or all(0.95 <= float(ratio) <= 1.25 for ratio in found.values())


def test_each_broken_assumption_is_named_even_if_it_crashes(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        """
import os, sys
from pyarray._holders import in_flight
from pyarray._lifetime import pins, result, sweep

if sys.orig_argv[-1] == "the counters add up":
    in_flight.wait = os.abort
pins.roots = list
result.level = sweep.level = lambda: result.Level(0, False)
"""
    )
    broken = {"CXX": "false", "XDG_CACHE_HOME": str(tmp_path)}
    result = pyarray("doctor", env=with_python_path(tmp_path) | broken)
    assert result.returncode == 1 and "bug report" in result.stdout
    failed = dict(re.findall(r"^FAILED +(.*)\n +(.*)", result.stdout, re.MULTILINE))
    assert failed.pop("a free returns memory and changes no value").startswith("released_bytes")
    assert failed.pop("the counters add up").startswith("It crashed")
    assert "C++ compiler" in failed.pop("an estimate matches a measured peak")
    assert "C++ compiler" in failed.pop("a fitted gradient has the same bits, and meets its budget")
    assert "C++ compiler" in failed.pop(
        "a loss in pieces has the same values, and meets its budget"
    )
    assert "C++ compiler" in failed.pop(
        "an offloaded model has NumPy's values, and meets its budget"
    )
    assert list(failed) == ["the guards hold"]


@pytest.mark.parametrize(("missed", "passes"), [(MIB // 4, True), (4 * MIB, False)])
def test_an_estimate_may_miss_a_kernels_workspace_but_not_an_array(monkeypatch, missed, passes):
    def short(array):
        estimate = pa.estimate(array)
        return dataclasses.replace(estimate, bytes=estimate.bytes - missed)

    monkeypatch.setattr(checks, "estimate", short)
    with nullcontext() if passes else pytest.raises(pa.PyArrayError, match="measured peak"):
        checks.for_this_machine()["an estimate matches a measured peak"]()


@pytest.mark.parametrize(
    ("check", "module", "name", "broken"),
    [
        (checks._fitting, mx, "sin", lambda x: x * x * 0),
        (checks._fitting, mx.random, "bernoulli", lambda _, shape, key: mx.zeros(shape, mx.bool_)),
        (checks._chunking, mx.fast, "rms_norm", lambda x, *_: x * 0),
    ],
)
def test_results_that_agree_with_each_other_and_are_wrong_fail(
    monkeypatch, check, module, name, broken
):
    monkeypatch.setattr(module, name, broken)
    with pytest.raises(pa.PyArrayError, match="differs from NumPy"):
        check()


@pytest.mark.parametrize(("estimated", "mark"), [(MIB // 2, "off"), (MIB, ""), (2 * MIB, "off")])
def test_an_estimate_that_is_far_from_the_measured_peak_is_marked(monkeypatch, estimated, mark):
    def fixed(array):
        return dataclasses.replace(pa.estimate(array), bytes=estimated)

    monkeypatch.setattr(ratios, "estimate", fixed)
    line = ratios._line("exp", mx.exp, [mx.zeros(MIB // 4)])
    assert line[:8].strip() == mark and f"{estimated / MIB:.2f}x" in line
