"""Metal's rules against what its host code allocates, and the cuts that keep its kernels."""

import json
import random

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from support.backend import HAS_GPU_KERNELS
from support.gpus import H100, M1, chain, dense, on_gpu, rise
from support.memory import MIB, about, ready
from support.metal_graphs import GRAPHS
from support.planning import cut_and_evaluated
from support.processes import ROOT

from pyarray._model import loader

MEASURED = json.loads((ROOT / "tests/model/metal_rises.json").read_text())
TILE, LEAST_PIXELS = 6, 4096  # Of Winograd's kernel.


@pytest.mark.parametrize("name", sorted({*GRAPHS, *MEASURED["rises"]}))
def test_an_estimate_is_close_to_what_metals_host_code_allocates(name):
    model, (outputs, inputs) = loader.load(), GRAPHS[name]()
    graph = model.read([array for _, array in tree_flatten([outputs])], resident=inputs)
    for gpu, measured in zip(MEASURED["architectures"], MEASURED["rises"][name], strict=True):
        top = model.explain(model.on_gpu(graph, gpu), headroom=1 << 60, lag="longest")
        assert 0.98 <= (top["rise"] - top["resident_bytes"]) / measured <= 1.10, gpu


def test_a_short_quantized_prompt_is_summed_in_float32_parts():
    weights = dense(1024, 512, dtype=mx.uint32), *[dense(1024, 64, dtype=mx.float16)] * 2
    short, single = (dense(rows, 4096, dtype=mx.float16) for rows in (32, 1))
    parts = 512 // (1024 // 32)
    assert rise(mx.quantized_matmul(short, *weights)) == 32 * 1024 * (2 + 4 * parts)
    assert rise(mx.quantized_matmul(single, *weights)) == 1024 * 2


def test_sorted_rows_copy_a_batch_of_weights_that_is_uneven():
    rows, picks = dense(64, 1, 256), ready(mx.zeros(64, mx.uint32))
    weights = dense(2, 4, 256, 256)[:, :2]
    products = [
        mx.gather_mm(rows, weights, rhs_indices=picks, sorted_indices=is_sorted)
        for is_sorted in (False, True)
    ]
    assert rise(products[1]) - rise(products[0]) == weights.nbytes


def test_full_never_takes_its_inputs_buffer():
    assert rise(mx.full((512, 512), dense(512, 512))) == MIB


@pytest.mark.parametrize(
    ("transform", "axis", "whole_arrays", "padded_arrays"),
    [(mx.fft.fft, 1, 1, 4), (mx.fft.ifft, 1, 4, 4), (mx.fft.fft, 0, 2, 8)],
)
def test_a_long_awkward_transform_is_padded(transform, axis, whole_arrays, padded_arrays):
    x = dense(*[64, 5000][:: 1 if axis else -1], dtype=mx.complex64)
    expected = whole_arrays * x.nbytes + padded_arrays * 64 * 16384 * 8
    assert rise(transform(x, axis=axis)) == pytest.approx(expected, rel=0.01)


@pytest.mark.skipif(not HAS_GPU_KERNELS, reason="only a GPU has the primitive")
@pytest.mark.parametrize(("features", "expected"), [(128, 0), (64, MIB)])
def test_rotating_part_of_a_row_takes_over_no_larger_buffer(features, expected):
    half = ready(dense(2, 4, 512, 128)[:1])
    options = {"traditional": False, "base": 1e4, "scale": 1.0, "offset": 0}
    rotated = mx.fast.rope(half, features, **options)
    del half
    mx.synchronize()
    assert rise(rotated) == about(expected)


@pytest.mark.parametrize(("headroom", "tasks"), [(1 << 60, 11), (0, 1)])
def test_a_command_buffer_that_lets_go_late_holds_one_more_task(headroom, tasks):
    x = chain(40, 64 * MIB)
    model, graph = loader.load(), on_gpu(x)
    held = [
        model.rise(graph, headroom=headroom, lag=lag) // x.nbytes for lag in ("longest", "late")
    ]
    assert held == [tasks + 1, tasks + 2]


@pytest.mark.parametrize(("spare_bytes", "buffers"), [(0, 1), (4, 9)])
def test_a_budget_allows_for_cached_buffers_that_are_too_large_to_reuse(spare_bytes, buffers):
    """MLX reuses a buffer that is up to a page too large. Rounding up can take that page."""
    x = mx.arange((MIB - spare_bytes) // 4)
    for _ in range(8):
        x = -x
    assert rise(x) == MIB and loader.load().highest_rise(on_gpu(x)) // MIB == buffers


def convolved(shape, padding=1, channels=128):
    """Lazy throughout, so that its size costs nothing."""
    kernel = [3] * (len(shape) - 1)
    x, weights = mx.zeros([*shape, channels]), mx.zeros([channels, *kernel, channels])
    return mx.conv_general(x, weights, padding=padding)


def read_for(result, box, architecture=M1):
    found = loader.load().cut_root(on_gpu(result, architecture), [*box, (0, result.shape[-1])])
    return found and found[:-1]


@pytest.mark.parametrize("seed", range(40))
def test_a_piece_of_winograds_convolution_has_the_wholes_tiles_and_kernel(seed):
    draw = random.Random(seed)
    shape = draw.choice([(1, 200, 131), (3, 64, 50), (40, 14, 14), (1, 5, 100, 70)])
    padding = draw.randint(0, 2)
    result = convolved(shape, [0, padding, padding][1 - len(shape) :])
    box = [tuple(sorted(draw.sample(range(n + 1), 2))) for n in result.shape[:-1]]
    read = read_for(result, box)
    images = read[-3][1] - read[-3][0] - 2 * (len(shape) == 4)
    assert images * np.prod([stop - start for start, stop in read[-2:]]) >= LEAST_PIXELS
    for (start, stop), (first, end), length in zip(read[-2:], box[-2:], shape[-2:], strict=True):
        assert start % TILE == 0
        # Each tile that is wanted reads the same 8x8 values as in the whole.
        assert start <= max(0, first // TILE * TILE - padding)
        assert stop >= min(length, -(-end // TILE) * TILE + 2 - padding)


@pytest.mark.parametrize(("channels", "architecture"), [(64, M1), (128, H100)])
def test_another_kernels_piece_reads_only_what_it_needs(channels, architecture):
    result = convolved((1, 200, 200), channels=channels)
    box = [(0, 1), (100, 101), (50, 52)]
    assert read_for(result, box, architecture) == [(0, 1), (99, 102), (49, 53)]


def test_no_piece_uses_winograds_kernel_where_the_whole_does_not():
    clips = convolved((2, 6, 64, 64), padding=(0, 1, 1))
    assert read_for(clips, [(0, 1), (0, 4), (0, 64), (0, 64)]) is None
    assert read_for(clips, [(0, 2), (0, 1), (0, 64), (0, 64)])[:2] == [(0, 2), (0, 3)]


def test_pieces_on_winograds_tiles_give_the_wholes_values():
    def result():
        numbers = np.random.default_rng(0)
        shapes = [(1, 400, 32, 32), (224, 3, 3, 32)]
        x, weights = (mx.array(numbers.integers(-2, 3, each), mx.float32) for each in shapes)
        return mx.conv2d(x, weights, padding=1).max(-1)

    found = result()
    assert cut_and_evaluated(found, 20 * MIB, on_gpu(found)) == 1
    np.testing.assert_allclose(found, result(), atol=0.1)
