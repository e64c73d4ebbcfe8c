import functools
import os
import random
import subprocess
import sys
import threading
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx import optimizers
from support.backend import ON_GPU
from support.memory import MIB, about, active, is_pending, measured_rise, plain_megabyte, ready
from support.processes import run_code
from support.threads import paused_thread

import pyarray as pa
from pyarray._base.errors import KNOWN_MLX
from pyarray._model import loader
from pyarray._peaks import moment


def test_it_evaluates_nothing_changes_nothing_and_keeps_nothing():
    pa.estimate(mx.ones(1))  # At first use the probe tests itself on a few scalars.
    before, x = active(), plain_megabyte(2.0)
    y = mx.square(x) + 1
    counters = active(), mx.get_peak_memory()
    estimate = pa.estimate(y)
    assert is_pending(y) and (active(), mx.get_peak_memory()) == counters
    assert estimate.bytes == about(MIB) and estimate.unknown == []
    assert y[0].item() == 5
    del x, y
    assert active() == before and estimate.temporaries[0].shape == (MIB // 4,)


def test_a_buffer_is_reused_only_if_nothing_else_holds_it():
    x = plain_megabyte()
    y = mx.exp(x)
    assert pa.estimate(y).bytes == about(MIB)
    del x
    assert pa.estimate(y).bytes == about(0) == measured_rise(y)


def test_views_and_what_is_evaluated_cost_nothing():
    x = plain_megabyte()
    assert pa.estimate(x).bytes == pa.estimate([]).bytes == 0
    assert pa.estimate(x.reshape(512, 512).T[::2], mx.broadcast_to(x, (9, len(x)))).bytes == 0
    assert pa.estimate(x.reshape(512, 512).T.reshape(-1)).bytes == about(MIB)


def test_resident_weights_count_once_and_are_no_temporaries():
    model = nn.Linear(1024, 1024, bias=False)
    y = model(mx.ones((1024, 1024)))
    estimate = pa.estimate(y, resident=model)
    assert estimate.resident_bytes == about(4 * MIB) and estimate.bytes == about(12 * MIB)
    assert sum(row.bytes for row in estimate.temporaries) == about(8 * MIB)
    assert is_pending(model.weight)


def test_it_finds_arrays_in_any_holder_and_prints_a_short_table():
    class Cache:
        def __init__(self):
            self.keys = [mx.arange(n * MIB // 4) for n in range(1, 9)]

    estimate = pa.estimate(Cache())
    assert estimate.bytes == about(36 * MIB) and estimate.least_bytes <= estimate.bytes
    lines = repr(estimate).splitlines()
    assert "36.0 MiB" in lines[0] and "8.0 MiB  Arange int32" in lines[1] and len(lines) < 10
    assert "Arange" in estimate._repr_html_()


@pytest.mark.interpreter
def test_a_recording_gives_temporaries_their_line_and_module():
    model = nn.Sequential(nn.ReLU(), nn.Linear(8, 4096))
    with pa.record():
        (row, *_) = pa.estimate(model(mx.ones((512, 8))), resident=model).temporaries
    assert (row.shape, row.dtype, row.module) == ((512, 4096), "float32", "model.layers[1]")
    assert "test_estimate.py" in row.site


def linear_step(*, checkpointed):
    """Its logits are far larger than its weights."""
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 4096))
    first = nn.utils.checkpoint(model.layers[0]) if checkpointed else model.layers[0]

    def loss():
        return mx.logsumexp(model.layers[1](first(mx.ones((512, 16)))))

    return model, *nn.value_and_grad(model, loss)()


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("updated", [False, True])
def test_a_resident_model_does_not_hide_the_step_that_it_is_part_of(checkpointed, updated):
    model, loss, gradients = linear_step(checkpointed=checkpointed)
    if updated:
        optimizers.SGD(0.1).update(model, gradients)
    results = [loss, model.parameters() if updated else gradients]
    estimate = pa.estimate(results, resident=model)
    assert estimate.resident_bytes < MIB
    assert 8 * MIB < measured_rise(results) < 1.05 * estimate.bytes < 32 * MIB


@pytest.mark.parametrize("earlier_operations", range(5))
def test_the_rise_stays_within_the_estimate_wherever_a_task_begins(earlier_operations):
    matrix = ready(mx.eye(256))
    y = functools.reduce(mx.matmul, [matrix] * 80)
    mx.eval(sum([mx.array(1)] * earlier_operations, mx.array(0)))
    estimate = pa.estimate(y)
    assert estimate.least_bytes <= measured_rise(y) <= estimate.bytes


def test_a_buffer_that_the_device_would_refuse_is_named(monkeypatch):
    monkeypatch.setattr(moment, "buffer_limit", lambda: 3 * MIB)
    x = mx.arange(1024.0)
    assert pa.estimate((x[:512, None] * x).sum()).too_large is None
    estimate = pa.estimate((x[:, None] * x).sum())
    assert (estimate.too_large.shape, estimate.too_large.bytes) == ((1024, 1024), 4 * MIB)
    assert "Multiply float32 1024x1024 needs one buffer of 4.0 MiB" in repr(estimate)


OPERATIONS = [
    lambda a, b: mx.tanh(a),
    lambda a, b: a + b,
    lambda a, b: a * b.T,
    lambda a, b: a.T,
    lambda a, b: (a.reshape(256, 64) @ b.reshape(256, 64)[:64]).reshape(a.shape),
    lambda a, b: mx.softmax(a, axis=-1),
    lambda a, b: a - a.mean(axis=1, keepdims=True),
    lambda a, b: mx.concatenate([a[:64], b[64:]]),
    lambda a, b: mx.where(a > 0, a, b),
    lambda a, b: a.astype(mx.float16).astype(mx.float32),
    lambda a, b: a[mx.arange(128)[::-1]],
    lambda a, b: a.at[:4].add(b[:4]),
    lambda a, b: mx.pad(a[2:-2, 2:-2], 2),
    lambda a, b: mx.grad(lambda a: (mx.sin(a) * b).sum())(a),
]
if not ON_GPU:  # There the working space of these depends on the kernel.
    OPERATIONS += [
        lambda a, b: a @ b,
        lambda a, b: mx.cumsum(a, axis=0),
        lambda a, b: mx.sort(a),
        lambda a, b: mx.fft.fft(a).real,
    ]


def random_graph(seed):
    choices, inputs = random.Random(seed), [mx.random.normal((128, 128)) for _ in range(3)]
    mx.eval(inputs)
    made = list(inputs)
    for _ in range(choices.randint(3, 25)):
        made.append(choices.choice(OPERATIONS)(*choices.choices(made[-6:], k=2)))
    return [made[-1], *choices.choices(made, k=2)], inputs


@pytest.mark.parametrize("seed", range(40))
def test_mlxs_counter_lies_between_the_two_figures_for_a_random_graph(seed):
    """Where between depends on how far MLX gets ahead of its work."""
    results, _inputs = random_graph(seed)
    estimate = pa.estimate(results)
    assert estimate.unknown == []
    assert (
        0.9 * estimate.least_bytes - 4096 <= measured_rise(results) <= 1.1 * estimate.bytes + 4096
    )


def test_a_deep_graph_needs_no_recursion():
    found = []

    def work():
        x = one = mx.ones(4)
        for _ in range(30_000):
            x = x + one
        found.append(pa.estimate(x).bytes)
        mx.eval(x)

    usual = threading.stack_size(256 << 10)
    try:
        (thread := threading.Thread(target=work)).start()
    finally:
        threading.stack_size(usual)
    thread.join()
    assert 0 < found[0] < 4096


def test_a_graph_that_another_thread_may_be_evaluating_is_refused():
    theirs, (reader, writer), started = [], os.pipe(), threading.Event()

    def work():
        theirs.append(mx.arange(MIB))
        started.set()
        os.read(reader, 1)

    (thread := threading.Thread(target=work)).start()
    try:
        assert started.wait(30)
        assert pa.estimate(mx.arange(MIB)).bytes == 4 * MIB
        while sys._current_frames()[thread.ident].f_code is not work.__code__:
            os.sched_yield()
        with pytest.raises(pa.PyArrayError, match="another thread may be evaluating"):
            pa.estimate(theirs)
    finally:
        os.close(writer)
        thread.join()
        os.close(reader)
    with paused_thread(lambda pause: theirs.append(mx.arange(MIB)) or pause()):
        assert pa.estimate(theirs[1]).bytes == 4 * MIB


def test_what_mlx_could_not_evaluate_is_refused():
    x = pa.from_values([1.0, 2.0])
    pa.free(x)
    with pytest.raises(pa.FreedArrayError):
        pa.estimate(x)
    with pytest.raises(ValueError, match="inside compile or vmap"):
        mx.vmap(lambda row: pa.estimate(row + 1) and row)(mx.ones((2, 2)))
    with pytest.raises(TypeError):
        pa.estimate(3)


# It waits for a second process to call it too, and then both give a model that is already built.
MEETING_COMPILER = """#!/bin/sh
cd "$XDG_CACHE_HOME"
if mkdir first; then cat meeting; else echo >meeting; fi
while [ "$1" != -o ]; do shift; done
cp "$BUILT" "$2"
"""


@pytest.mark.once
def test_two_processes_can_compile_at_once_and_a_third_needs_no_compiler(tmp_path):
    code = "import mlx.core as mx, pyarray as pa; print(pa.estimate(mx.arange(4096)).bytes)"
    loader.load()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pyarray")
    built = min(cache.glob(f"model-{mx.__version__}-{loader._fingerprint()}-*.so"))
    os.mkfifo(tmp_path / "meeting")
    (compiler := tmp_path / "compiler").write_text(MEETING_COMPILER)
    compiler.chmod(0o755)
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "CXX": str(compiler), "BUILT": str(built)}
    options = {"env": env, "stdout": subprocess.PIPE, "text": True}
    racing = [subprocess.Popen([sys.executable, "-c", code], **options) for _ in range(2)]
    assert [process.communicate()[0] for process in racing] == ["16384\n"] * 2
    assert len(list((tmp_path / "pyarray").iterdir())) == 1
    assert run_code(code, env=env | {"CXX": "false"}).stdout == "16384\n"


@pytest.mark.parametrize(("version", "blames_mlx"), [(KNOWN_MLX, False), ("0.99.0", True)])
def test_an_error_on_the_known_mlx_blames_the_compiler(monkeypatch, version, blames_mlx):
    said = "calls.h:32:29: error: no type named 'bad_alloc' in namespace 'std'"
    monkeypatch.setattr(loader, "_VERSION", version)
    text = loader._explanation(subprocess.CalledProcessError(1, "c++", stderr=said))
    assert ("install mlx" in text) == blames_mlx
    assert loader._OLDEST_COMPILER in text and text.endswith(said)


def test_without_a_compiler_it_says_what_to_install_and_peaks_keep_their_line(tmp_path):
    code = """
        import mlx.core as mx, pyarray as pa
        with pa.record() as recording, pa.budget("1 GiB"):
            held = mx.arange(1 << 18)
            mx.eval(held)
            mx.eval(mx.arange(1 << 22).sum())
        print(recording.report.peak)
        try:
            pa.estimate(held + 1)
        except pa.PyArrayError as error:
            print(error)
        """
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "CXX": "no-such-compiler"}
    text = run_code(code, env=env).stdout
    assert "Peak 17.0 MiB, at <string>:6" in text and "1.0 MiB  held by held (1 array" in text
    assert "16.0 MiB beyond what was held" in text
    assert text.count(loader.HOW_TO_INSTALL) == 2 and "no-such-compiler" in text
