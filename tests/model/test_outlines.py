"""The quick bound of an outline, and the check of the readers that fill one."""

import os
import re
from pathlib import Path

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from support.backend import HAS_GPU_KERNELS
from support.cut_cases import RULES, Draw
from support.gpus import M1, M1_MAX, M5, installed_primitives
from support.memory import MIB, active, ready
from support.processes import python
from support.random_graphs import build

import pyarray as pa
from pyarray._model import known_operations, loader


def is_bounded(arrays):
    """Asserts that no replay is above the bound, on any device."""
    model = loader.load()
    if not (outline := model.outline(arrays)):
        return False
    graph, on_gpu = model.expand(outline), model.bound_on_gpu(outline)
    assert outline["bound"] is None or outline["bound"] >= model.highest_rise(graph)
    for architecture in (M1, M1_MAX, M5) if on_gpu is not None else ():
        assert on_gpu >= model.highest_rise(model.on_gpu(graph, architecture))
    return outline["bound"] is not None


def test_no_replay_of_a_random_graph_is_above_its_bound():
    graphs = [build(seed)[0] for seed in range(20)]
    graphs += [rule(Draw(seed)) for rule in RULES.values() for seed in range(3)]
    bounded = [is_bounded([array for _, array in tree_flatten([tree])]) for tree in graphs]
    assert sum(bounded) > 0.8 * len(graphs)


def odd(*shape):
    """Evaluated, with gaps along every axis."""
    return ready(mx.zeros([2 * n for n in shape])[(slice(None, None, 2),) * len(shape)])


def quantized(*shape):
    return ready(mx.quantize(mx.zeros(shape)))


@pytest.mark.parametrize(
    "operation",
    [
        lambda: odd(16, 1 << 14) @ odd(1 << 14, 16),
        lambda: ready(mx.arange(2.0**20).reshape(4, -1)) @ ready(mx.ones((4, 1 << 18)) + 0).T,
        lambda: ready(mx.arange(2.0**16).reshape(32, 32, 64)).transpose(2, 0, 1) @ odd(32, 2),
        lambda: mx.addmm(odd(64), odd(64, 512), odd(512, 64)),
        lambda: mx.sort(odd(4, 5000).astype(mx.int8)),
        lambda: mx.argsort(odd(4, 5000)),
        lambda: mx.cumsum(odd(64, 512), 0),
        lambda: odd(64, 64, 64).sum(1),
        lambda: odd(2048, 1024).astype(mx.bool_).sum(0),
        lambda: odd(4, 512, 64).astype(mx.float16).sum(0),
        lambda: mx.quantized_matmul(odd(32, 16384), *quantized(32, 16384)),
        lambda: mx.logsumexp(odd(64, 512), -1),
        lambda: mx.quantized_matmul(odd(2, 16384), *quantized(16384, 64), transpose=False),
        lambda: mx.gather_mm(
            odd(1, 1, 4096), odd(2, 4096, 2), None, mx.zeros(64, mx.uint32), sorted_indices=True
        ),
        lambda: mx.gather_mm(
            odd(4, 1, 512),
            ready(mx.zeros((2, 4, 512, 512))).swapaxes(-1, -2),
            rhs_indices=mx.zeros(4, mx.uint32),
            sorted_indices=True,
        ),
        lambda: mx.gather_qmm(
            odd(1, 1, 4096),
            *quantized(2, 2, 4096),
            rhs_indices=mx.zeros(64, mx.uint32),
            sorted_indices=True,
        ),
    ],
)
def test_the_bound_covers_an_operations_copies_and_partial_results(operation):
    assert is_bounded([operation()])


def test_dense_weights_are_no_part_of_the_bound():
    x, weight = odd(1, 4096), ready(mx.zeros((4096, 4096)))
    packed = ready(mx.quantize(weight))
    outline = loader.load().outline([mx.quantized_matmul(x @ weight.T, *packed)])
    assert outline["bound"] < packed[0].nbytes


@pytest.mark.parametrize(("room", "expansions"), [(1024 * MIB, 0), (3 * MIB, 1)])
def test_watchers_share_one_outline_and_expand_it_only_if_it_can_matter(
    monkeypatch, room, expansions
):
    def counted(name):
        function = getattr(model, name)
        monkeypatch.setattr(model, name, lambda each: calls.append(name) or function(each))

    def step(length):
        x = mx.arange(length)
        for _ in range(8):
            x = -x
        mx.eval(x.max())

    model, calls = loader.load(), []
    mx.reset_peak_memory()
    with pa.record(), pa.budget(active() + room, fit=True), pa.budget("2 GiB", strict=True):
        step(MIB // 2)
        counted("outline"), counted("expand")
        step(MIB // 4)
        assert (calls.count("outline"), calls.count("expand")) == (1, expansions)


def test_each_reader_of_settings_has_a_known_operation_and_reads_it_right():
    model, cases = loader.load(), list(known_operations.cases())
    readers = {name for name in installed_primitives() if model.has_rules(name)["settings"]}
    assert {primitive for primitive, *_ in cases} == readers
    for primitive, operation, expected in cases:
        if not HAS_GPU_KERNELS and not model.has_rules(primitive)["cpu"]:
            continue
        assert model.settings_of(operation(), primitive) == expected


LATER_MLX = """
import mlx.core as mx, pyarray as pa
mx.__version__ = "0.99.0"
x, kernel = mx.ones((1, 4000, 4)), mx.ones((64, 3, 4))
result = mx.conv1d(x, kernel, stride=2, padding=1).max(-1)
print(pa.estimate(result).unknown, pa.estimate(result, chunk=True).bytes > 2000 * 64 * 4)
"""


@pytest.mark.once
def test_on_an_mlx_that_reorders_a_state_that_primitive_has_no_rule(tmp_path):
    header = (Path(mx.__file__).parent / "include/mlx/primitives.h").read_text()
    now = r"make_tuple\(\s*kernel_strides_,\s*padding_lo_,\s*padding_hi_,"
    header, count = re.subn(now, "make_tuple(padding_lo_, padding_hi_, kernel_strides_,", header)
    assert count == 1
    (tmp_path / "mlx").mkdir()
    (tmp_path / "mlx/primitives.h").write_text(header)
    flags = f"-O0 -fvisibility-inlines-hidden -I{tmp_path}"
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "CXXFLAGS": flags}
    result = python("-c", LATER_MLX, env=env)
    assert result.stdout == "['Convolution'] True\n", result.stderr
