import gc
import os
import sys

import mlx.core as mx
import pytest
import structlog
from support.memory import megabyte, plain_megabyte
from support.processes import ROOT, python

import pyarray as pa
from pyarray._arrays import registry
from pyarray._config import settings
from pyarray._probe import probe

# An M5 and a CUDA card would multiply float32 matrices in TF32, which keeps only three digits.
os.environ["MLX_ENABLE_TF32"] = "0"
mx.default_stream(mx.default_device())  # An imported function runs on the first stream.
mx.eval(mx.random.state[0])  # Made on first use, which would fall into some test's count.
collected = None


# A test in these folders gets these markers unless it has one, so that CI leaves no new file out.
MARKERS = {"core": ["interpreter", "native"], "model": ["native"]}


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    """Tests that import much come last: a larger heap is several times slower to search."""

    def weight(item):
        return bool(item.get_closest_marker("model")), item.path.parent.name in ("docs", "extras")

    for item in items:
        markers = MARKERS.get(item.path.parent.name, [])
        if not any(map(item.get_closest_marker, markers)):
            for marker in markers:
                item.add_marker(marker)
    items.sort(key=weight)


def leftovers():
    """Changes if a test leaves arrays behind: each refers to its class."""
    return mx.get_active_memory(), sys.getrefcount(mx.array), sys.getrefcount(pa.Array)


@pytest.fixture(autouse=True)
def clean_state(monkeypatch):
    global collected
    monkeypatch.setenv("COLUMNS", "1000")  # So that a phrase is on one line.
    # A collection takes longer than most tests do.
    if leftovers() != collected:
        gc.collect()
        collected = leftovers()
    yield
    registry.pins.clear()
    registry.tracked_holders.clear()
    structlog.reset_defaults()
    assert settings.current() == pa.Config()
    assert not probe.open_scopes() and not probe.is_armed()


@pytest.fixture(scope="session")
def language_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language_model")
    # In another process, so that this one's heap stays small and quick to search.
    code = "import pathlib, sys, support.language_model as m; m.write(pathlib.Path(sys.argv[1]))"
    result = python("-c", code, folder, cwd=ROOT / "tests")
    assert result.returncode == 0, result.stderr
    return folder


@pytest.fixture(params=["tracked", "plain"])
def kind(request):
    """A way to make arrays, and the options under which sweeps and scopes free them."""
    if request.param == "tracked":
        return megabyte, {}
    return plain_megabyte, {"include_untracked": True}
