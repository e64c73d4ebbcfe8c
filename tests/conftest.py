import gc
import io
import os
import queue
import subprocess
import sys
import textwrap
import threading
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
import structlog
from mlx.utils import tree_flatten

import pyarray as pa
from pyarray._arrays import registry
from pyarray._commands import cli
from pyarray._config import settings
from pyarray._probe import probe

# An M5 and a CUDA card would multiply float32 matrices in TF32, which keeps only three digits.
os.environ["MLX_ENABLE_TF32"] = "0"
MIB = 1 << 20
ON_GPU = mx.default_device().type == mx.gpu
ON_CUDA = mx.cuda.is_available()
ROOT = Path(__file__).parent.parent
LANGUAGE_MODEL = "openai-community/gpt2"
KV_BYTES_A_TOKEN = 12 * 2 * 768 * 4  # Its layers, a key and a value, their width, float32.
KV_CACHE_BYTES = 256 * KV_BYTES_A_TOKEN  # mlx-lm makes room for 256 tokens at a time.
mx.default_stream(mx.default_device())  # An imported function runs on the first stream.
mx.eval(mx.random.state[0])  # Made on first use, which would fall into some test's count.
NO_BYTECODE = "-B"  # Under a limit on the size of files, Python leaves its own cut short.
collected = None
HEAVY = {
    "test_magics",
    "test_notebooks",
    "test_onnx",
    "test_readers",
    "test_report",
    "test_runtime",
    "test_sizing",
}


def has_gpu_kernels():
    """False also for a GPU that is simulated with the CPU's kernels: MLX fuses nothing for that."""
    mx.export_to_dot(graph := io.StringIO(), mx.fast.rms_norm(mx.ones(2), None, 1e-5))
    return "RMSNorm" in graph.getvalue()


HAS_GPU_KERNELS = has_gpu_kernels()


def pytest_collection_modifyitems(items):
    """Tests that import much come last: a larger heap is several times slower to search."""

    def weight(item):
        return bool(item.get_closest_marker("model")), item.path.stem in HEAVY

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
    code = "import language_model, pathlib, sys; language_model.write(pathlib.Path(sys.argv[1]))"
    result = python("-c", code, folder, cwd=ROOT / "tests")
    assert result.returncode == 0, result.stderr
    return folder


def active():
    mx.synchronize()
    return mx.get_active_memory()


def ready(tree):
    mx.eval(tree)
    if ON_GPU:  # A command buffer holds its inputs for a moment after `eval` has returned.
        mx.synchronize()
    return tree


def is_pending(array):
    try:
        return mx.get_array_buffer_size(array) is None
    except ValueError:
        return True


def measured_rise(arrays):
    before = active()
    mx.clear_cache()  # A buffer from it can be larger than was asked for.
    mx.reset_peak_memory()
    mx.eval(arrays)
    mx.synchronize()
    return max(0, mx.get_peak_memory() - before)


def peak_of(program, path=None):
    mx.reset_peak_memory()
    with pa.record(path) as recording:
        program()
    peak = recording.report.peak
    assert peak.measured and peak.bytes == mx.get_peak_memory()
    return peak


def bits(tree):
    return [bytes(mx.contiguous(array)) for _, array in tree_flatten(tree)]


def plain_megabyte(value=1.0):
    return ready(mx.contiguous(mx.full((MIB // 4,), value)))


def megabyte(value=1.0, name=None):
    return pa.track(plain_megabyte(value), name)


def fresh(parameter):
    """An MLX array in a test's parameters is made late, or another test's sweep would free it."""
    return parameter() if callable(parameter) else parameter


def about(size):
    return pytest.approx(size, abs=MIB // 64)


def dlpack_view(array):
    """Unasked, MLX exports a GPU's buffer, which NumPy refuses."""
    return np.from_dlpack(array, device="cpu")


def has_data(array):
    return getattr(array, "valid", True) and mx.eval(array) is None


@pytest.fixture(params=["tracked", "plain"])
def kind(request):
    """A way to make arrays, and the options under which sweeps and scopes free them."""
    if request.param == "tracked":
        return megabyte, {}
    return plain_megabyte, {"include_untracked": True}


@contextmanager
def paused_thread(function):
    """Run `function(pause)` on a thread that stays in `pause()` for the length of the block."""
    ready, done = threading.Event(), threading.Event()

    def pause():
        ready.set()
        done.wait(30)

    thread = threading.Thread(target=function, args=(pause,), name="worker")
    thread.start()
    try:
        assert ready.wait(30)
        yield
    finally:
        done.set()
        thread.join()


@contextmanager
def blocked_thread():
    """One that can reach MLX, and is idle in C code, where an evaluation would be too."""
    (reader, writer), ready = os.pipe(), threading.Event()

    def work():
        ready.set()
        os.read(reader, mx.float32.size)

    (thread := threading.Thread(target=work)).start()
    try:
        assert ready.wait(30)
        while sys._current_frames()[thread.ident].f_code is not work.__code__:
            os.sched_yield()
        yield
    finally:
        os.close(writer)
        thread.join()
        os.close(reader)


@contextmanager
def inside_an_evaluation():
    """Keep another thread in a call that evaluates. Gives a pending array of that thread's."""
    made, leave = queue.SimpleQueue(), queue.SimpleQueue()

    class Slow(io.BytesIO):
        def write(self, data):
            if not self.tell():
                made.put(mx.ones(2) + 1)
                leave.get(timeout=300)
            return super().write(data)

    (thread := threading.Thread(target=lambda: mx.save(Slow(), mx.array(1)))).start()
    try:
        yield made.get(timeout=30)
    finally:
        leave.put(None)
        thread.join()


def on_thread(function):
    thread = threading.Thread(target=function, name="worker")
    thread.start()
    thread.join()


def with_python_path(folder):
    """The environment with this folder first. MLX itself may be on the rest of the path."""
    folders = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(folders)}


def python(*args, **options):
    options = {"capture_output": True, "text": True, "timeout": 600} | options
    return subprocess.run([sys.executable, *map(str, args)], **options)


def pyarray(*args, **options):
    return python("-m", "pyarray", *args, **options)


def command(*args):
    """`pyarray`, in this process, for the commands that run no program."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), mock.patch("sys.argv", ["", *map(str, args)]):
        status = cli.main()
    return subprocess.CompletedProcess(args, status, out.getvalue(), err.getvalue())


def run_code(code, *flags, **options):
    result = python(*flags, "-c", textwrap.dedent(code), **options)
    assert result.returncode == 0, result.stderr
    return result
