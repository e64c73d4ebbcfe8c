import os
import random
import subprocess
import sys
import threading

import mlx.core as mx
import mlx.nn as nn
import pytest
from conftest import MIB, ON_GPU, about, active, is_pending, paused_thread, plain_megabyte, run_code

import pyarray as pa
from pyarray._native.model import loader
from pyarray._peaks import moment


def measured(arrays):
    before = active()
    mx.clear_cache()  # A buffer from it can be larger than was asked for.
    mx.reset_peak_memory()
    mx.eval(arrays)
    mx.synchronize()
    return max(0, mx.get_peak_memory() - before)


def test_it_evaluates_nothing_changes_nothing_and_keeps_nothing():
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
    assert pa.estimate(y).bytes == about(0) == measured(y)


def test_views_and_what_is_evaluated_cost_nothing():
    x = plain_megabyte()
    assert pa.estimate(x).bytes == pa.estimate([]).bytes == 0
    assert pa.estimate(x.reshape(512, 512).T[::2], mx.broadcast_to(x, (9, len(x)))).bytes == 0
    assert pa.estimate(x.reshape(512, 512).T.reshape(-1)).bytes == about(MIB)


def test_resident_weights_count_once_and_are_no_temporaries():
    model = nn.Linear(1024, 1024, bias=False)
    y = model(mx.ones((256, 1024)))
    estimate = pa.estimate(y, resident=model)
    assert estimate.resident_bytes == about(4 * MIB) and estimate.bytes == about(6 * MIB)
    assert all(row.shape != (1024, 1024) for row in estimate.temporaries)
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


def test_a_recording_gives_temporaries_their_line_and_module():
    model = nn.Sequential(nn.ReLU(), nn.Linear(8, 4096))
    with pa.record():
        (row, *_) = pa.estimate(model(mx.ones((512, 8))), resident=model).temporaries
    assert (row.shape, row.dtype, row.module) == ((512, 4096), "float32", "model.layers[1]")
    assert "test_estimate.py" in row.site


def test_an_operation_with_no_rule_is_named():
    graph = loader.load().read([mx.linalg.inv(mx.eye(4), stream=mx.cpu)])
    assert moment.highest(loader.load(), graph, MIB, all_on_metal=True).unknown == ["Inverse"]


def test_metals_rules_round_to_pages_and_convolve_without_unfolding():
    def on_metal(array):
        graph = loader.load().read([array])
        return moment.highest(loader.load(), graph, 1 << 40, all_on_metal=True).rise

    images, kernel = mx.random.normal((1, 64, 64, 16)), mx.random.normal((16, 3, 3, 16))
    mx.eval(images, kernel)
    assert on_metal(mx.arange(4097)) == 32768
    assert on_metal(mx.conv2d(images, kernel, padding=1)) == images.nbytes
    assert (
        pa.estimate(mx.conv2d(images, kernel, padding=1, stream=mx.cpu)).bytes > 9 * images.nbytes
    )


OPERATIONS = [
    lambda a, b: mx.tanh(a),
    lambda a, b: a + b,
    lambda a, b: a * b.T,
    lambda a, b: a.T,
    lambda a, b: a @ b,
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
    assert 0.9 * estimate.least_bytes - 4096 <= measured(results) <= 1.1 * estimate.bytes + 4096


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
    theirs, (reader, writer), ready = [], os.pipe(), threading.Event()

    def work():
        theirs.append(mx.arange(MIB))
        ready.set()
        os.read(reader, 1)

    (thread := threading.Thread(target=work)).start()
    try:
        assert ready.wait(30)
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


@pytest.mark.once
def test_two_processes_can_compile_at_once_and_a_third_needs_no_compiler(tmp_path):
    code = "import mlx.core as mx, pyarray as pa; print(pa.estimate(mx.arange(4096)).bytes)"
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "CXXFLAGS": "-O0"}
    options = {"env": env, "stdout": subprocess.PIPE, "text": True}
    racing = [subprocess.Popen([sys.executable, "-c", code], **options) for _ in range(2)]
    assert [process.communicate()[0] for process in racing] == ["16384\n"] * 2
    assert len(list((tmp_path / "pyarray").iterdir())) == 1
    assert run_code(code, env=env | {"CXX": "false"}).stdout == "16384\n"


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
