"""The rules of single operations. A GPU's are held to what MLX's source allocates."""

from functools import partial

import mlx.core as mx
import pytest
from support.backend import ON_GPU
from support.gpus import H100, M1, M1_MAX, M5, chain, dense, installed_primitives, on_gpu, rise
from support.memory import MIB, about, measured_rise, ready

import pyarray as pa
from pyarray._model import loader

PAGE = 16384
# What the model counts as unknown, because MLX has no such kernel on that device.
UNKNOWN = {
    "cpu": """CrossEntropy CrossEntropyVJP CustomKernel GatedDeltaUpdate GatedDeltaUpdateVJP
        GatherQQMM LayerNorm LayerNormVJP RMSNorm RMSNormVJP RoPE ScaledDotProductAttention
        ScaledDotProductAttentionVJP""",
    "gpu": "Cholesky Eig Eigh Inverse LUF QRF SVD",
}


@pytest.mark.parametrize("device", UNKNOWN)
def test_each_primitive_of_the_installed_mlx_has_a_rule_or_is_listed_as_unknown(device):
    primitives = installed_primitives()
    assert primitives >= {"Add", "RMSNorm", "AllReduce"}
    missing = {name for name in primitives if not loader.load().has_rules(name)[device]}
    assert missing == set(UNKNOWN[device].split()) & primitives


def test_an_operation_with_no_rule_is_named():
    assert loader.load().unknown(on_gpu(mx.linalg.inv(mx.eye(4), stream=mx.cpu))) == ["Inverse"]


def test_a_gpu_rounds_buffers_up_to_pages():
    assert rise(mx.arange(4097)) == 2 * PAGE


def test_a_gpu_convolves_without_unfolding():
    images, kernel = dense(1, 64, 64, 16), dense(16, 3, 3, 16)
    assert rise(mx.conv2d(images, kernel, padding=1)) == images.nbytes
    on_cpu = mx.conv2d(images, kernel, padding=1, stream=mx.cpu)
    assert pa.estimate(on_cpu).bytes > 9 * images.nbytes


def test_awkward_channels_are_padded_to_a_multiple_of_16():
    images, kernel = dense(1, 64, 64, 24), dense(16, 3, 3, 24)
    result = mx.conv2d(images, kernel, padding=1)
    assert rise(result) == about(result.nbytes + 4 * 32 * (64 * 64 + 16 * 9) + PAGE)


def test_one_clip_holds_a_convolution_for_each_depth_of_the_kernel():
    clip, kernel = dense(1, 6, 64, 64, 16), dense(16, 3, 3, 3, 16)
    by_depth = mx.conv3d(clip, kernel, padding=(0, 1, 1))
    at_once = mx.conv3d(clip, kernel, padding=1)
    assert rise(by_depth) == 4 * by_depth.nbytes + kernel.nbytes
    assert rise(at_once) == at_once.nbytes


def test_part_of_a_quantized_cache_is_copied_only_if_its_matrices_are_not_dense():
    cache = [dense(8, 4096, 16, dtype=mx.uint32), dense(8, 4096, 2), dense(8, 4096, 2)]
    queries = dense(8, 4, 128)
    first = mx.quantized_matmul(queries, *(part[:, :2048] for part in cache))
    alternate = mx.quantized_matmul(queries, *(part[:, ::2] for part in cache))
    assert rise(first) == first.nbytes
    assert rise(alternate) == first.nbytes + sum(part.nbytes for part in cache) // 2


def test_an_m5_sums_a_long_product_in_parts():
    a, b = dense(1024, 3072, dtype=mx.float16), dense(3072, 1024, dtype=mx.float16)
    assert rise(a @ b, M1) == 2 * MIB and rise(a @ b, M5) == 2 * MIB + 2 * 4 * MIB


def test_a_scan_on_a_gpu_never_takes_its_inputs_buffer():
    scanned, taken = mx.cumsum(dense(512, 512), axis=1), mx.exp(dense(512, 512))
    assert [rise(scanned), rise(taken)] == [MIB, 0]


def test_a_reduction_copies_an_input_with_awkward_strides():
    x = dense(512, 1024)
    assert rise(x[:, :512].sum(axis=1)) == about(0) and rise(x[:, ::2].sum(axis=1)) == about(MIB)


@pytest.mark.parametrize(("dtype", "buffers"), [(mx.float32, 1), (mx.int64, 4)])
def test_eight_byte_values_are_merged_from_shorter_blocks(dtype, buffers):
    x = dense(64, 2048, dtype=dtype)
    assert rise(mx.sort(x)) == buffers * x.nbytes


def test_a_transform_of_several_axes_goes_through_other_arrays():
    x = dense(32, 64, 64, dtype=mx.complex64)
    rises = [rise(mx.fft.fftn(x, axes=range(3 - n, 3))) for n in (1, 2, 3)]
    assert rises == [MIB, 3 * MIB, 5 * MIB]  # Each further axis is first copied to be innermost.


@pytest.mark.parametrize(("architecture", "operations"), [(M1, 41), (M1_MAX, 51), (H100, 101)])
def test_each_gpu_commits_after_its_own_number_of_operations(architecture, operations):
    tasks_in_flight = 11
    held = rise(chain(2000, PAGE // 4), architecture) // PAGE
    assert held == tasks_in_flight * operations + 1


def test_a_large_operation_ends_a_task_on_metal_far_sooner_than_on_an_h100():
    held = [rise(chain(400, 64 * MIB), each) // (256 * MIB) for each in (M1, H100)]
    assert held == [11 + 1, 11 * 16 + 1]  # Past 40 Mi elements, and past 1,000.


def test_the_users_own_limit_on_operations_is_honoured(monkeypatch):
    monkeypatch.setenv("MLX_MAX_OPS_PER_BUFFER", "4")
    assert rise(chain(200, PAGE // 4)) // PAGE == 11 * 5 + 1


@pytest.mark.skipif(ON_GPU, reason="MLX reads those limits itself")
@pytest.mark.skipif(not hasattr(mx, "config"), reason="this MLX cannot be asked")
def test_an_estimate_does_not_set_mlxs_limits():
    """MLX keeps the first default that it is asked with."""
    rise(chain(2, 8))
    assert mx.config.get("MLX_MAX_OPS_PER_BUFFER", 7) == 7


@pytest.mark.parametrize("name", ["svd", "eigh", "eig", "qr", "eigvalsh", "lu_factor"])
def test_lapacks_workspace_is_counted(name):
    matrix = ready(mx.random.normal((256, 256)))
    results = getattr(mx.linalg, name)(matrix, stream=mx.cpu)
    estimate = pa.estimate(results)
    assert estimate.unknown == []
    most = 1.4 if ON_GPU else 1.3  # A GPU's allocator rounds each workspace up to pages.
    assert 0.95 < estimate.bytes / measured_rise(results) < most


@pytest.mark.parametrize(
    "operation", [partial(mx.softmax, axis=1), mx.hadamard_transform, mx.exp, mx.sort]
)
def test_only_some_operations_take_over_the_whole_buffer_of_a_slice(operation):
    result = operation(ready(dense(1024, 512)[:512]))
    assert pa.estimate(result).bytes == about(measured_rise(result))


@pytest.mark.parametrize(
    "part",
    [
        lambda x: x[:1],
        lambda x: x[:1, :1],
        lambda x: mx.split(x, 2)[0],
        lambda x: x[:1, ::-1, ::-1][:, ::-1, ::-1],
    ],
)
@pytest.mark.parametrize("columns", [MIB // 8, MIB // 4])
def test_a_part_of_an_array_with_gaps_is_dense_only_in_rows_or_columns(part, columns):
    repeated = mx.broadcast_to(dense(2, 1, MIB // 4)[..., :columns], (2, 8, columns))
    result = mx.square(part(repeated))
    assert pa.estimate(result).bytes == about(measured_rise(result))
