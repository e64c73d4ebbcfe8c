"""No rule for the CPU is below MLX's own counter, whatever the layout and dtype of its inputs."""

import math
import os
import random
import tempfile
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import pytest
from support.gpus import installed_primitives
from support.memory import measured_rise, ready
from support.processes import ROOT, on_two_ranks

import pyarray as pa
from pyarray._model import loader

SEEDS = int(os.environ.get("RANDOM_LAYOUTS", "24"))
FLOATS = (mx.float32, mx.float16, mx.bfloat16)
SCALARS = 256  # Bytes, for the scalars and offsets that kernels make for themselves.
CASES = {}


class Draw(random.Random):
    """Makes evaluated inputs. It holds some, so an operation can take over only the others."""

    def __init__(self, seed):
        super().__init__(seed)
        self.dtype, self.held = self.choice(FLOATS), []
        self.shape = self.sample([self.choice([1, 3, 4]), self.choice([16, 24]), 64], 3)

    def __call__(self, shape=None, dtype=None, value=1):
        shape, dtype = list(self.shape if shape is None else shape), dtype or self.dtype
        changes = self.choices([dense, transposed, broadcast, strided, sliced, backwards], k=2)
        views = []
        for change in changes[: self.randint(0, 2)] if shape else ():
            shape, view = change(self, shape)
            views.append(view)
        array = ready(mx.full(shape, value, dtype))
        for view in reversed(views):
            array = view(array)
        ready(array)
        if self.random() < 0.4:
            self.held.append(array)
        return array

    def axis(self):
        return self.randrange(3)

    def axes(self):
        return sorted(self.sample(range(3), self.randint(1, 3)))

    def resized(self, axis, length):
        return [length if k == axis else n for k, n in enumerate(self.shape)]

    def indices(self, shape=None):
        return self(shape, self.choice([mx.int32, mx.uint32]), 0)

    def matrices(self, rows, columns, dtype=None):
        return self([*self.choice([[], [1], [3]]), rows, columns], dtype)

    def squares(self):
        """Positive definite. Their values need their shape, so they have fewer layouts."""
        side = self.choice([24, 40])
        x = ready(mx.contiguous(mx.tile(mx.eye(2 * side) * 3 + 0.01, (2, 1, 1))))
        x = self.choice([x[:, :side, :side], x[:, ::2, ::2], mx.broadcast_to(x[0], x.shape), x])
        return ready(x.swapaxes(1, 2) if self.random() < 0.5 else x)

    def packed(self, *shape):
        """Weights of 4 bits in groups of 32, with their scales and biases."""
        groups = [*shape[:-1], shape[-1] // 32]
        return self([*shape[:-1], shape[-1] // 8], mx.uint32), self(groups), self(groups)


# Each layout gives the shape of an array, and the view that makes that array the wanted shape.


def dense(draw, shape):
    return shape, lambda x: x


def transposed(draw, shape):
    axes = draw.sample(range(len(shape)), len(shape))
    return [shape[axes.index(k)] for k in range(len(shape))], lambda x: x.transpose(axes)


def broadcast(draw, shape):
    return [draw.choice([1, n]) for n in shape], lambda x: mx.broadcast_to(x, shape)


def strided(draw, shape):
    steps = [draw.choice([1, 2]) for _ in shape]
    where = tuple(slice(None, None, step) for step in steps)
    return [n * step for n, step in zip(shape, steps, strict=True)], lambda x: x[where]


def sliced(draw, shape):
    larger = list(shape)
    larger[draw.randrange(len(shape))] *= 3
    return larger, lambda x: x[tuple(map(slice, shape))]


def backwards(draw, shape):
    axis = draw.randrange(len(shape))
    return shape, lambda x: x[(slice(None),) * axis + (slice(None, None, -1),)]


def case(primitives):
    def add(build):
        CASES.update(dict.fromkeys(primitives.split(), build))

    return add


def pointwise(inputs, dtype=None, **functions):
    for name, function in functions.items():
        CASES[name] = lambda draw, f=function: f(*(draw(dtype=dtype) for _ in range(inputs)))


def by_name(names):
    return {name: getattr(mx, name.lower()) for name in names.split()}


pointwise(1, **by_name("Abs ArcCos ArcCosh ArcSin ArcSinh ArcTan ArcTanh Ceil Cos Cosh Erf ErfInv"))
pointwise(1, **by_name("Exp Expm1 Floor Log Log1p Negative Round Sigmoid Sign Sin Sinh Sqrt"))
pointwise(1, **by_name("Square Tan Tanh"), StopGradient=mx.stop_gradient, ConvertFP8=mx.to_fp8)
pointwise(1, mx.complex64, **by_name("Conjugate Imag Real"))
pointwise(1, mx.int32, BitwiseInvert=mx.bitwise_invert)
pointwise(1, mx.bool_, LogicalNot=mx.logical_not)
pointwise(2, **by_name("Add ArcTan2 DivMod Divide Equal Greater Less LogAddExp Maximum Minimum"))
pointwise(2, **by_name("Multiply Power Remainder Subtract"), NotEqual=mx.not_equal)
pointwise(2, GreaterEqual=mx.greater_equal, LessEqual=mx.less_equal)
pointwise(2, mx.int16, BitwiseBinary=mx.bitwise_xor, FloorDivide=mx.floor_divide)
pointwise(2, mx.bool_, LogicalAnd=mx.logical_and, LogicalOr=mx.logical_or)

CASES |= {
    "AsType": lambda d: d().astype(d.choice([mx.int8, mx.int16, mx.int32, mx.int64])),
    "Select": lambda d: mx.where(d(dtype=mx.bool_), d(), d(d.choice([None, []]))),
    "Full": lambda d: mx.full(d.shape, d(d.shape[d.randrange(4) :])),
    "Copy": lambda d: mx.vjp(mx.exp, [-d()], [d()])[0],
    "Depends": lambda d: mx.depends([d()], [d()]),
    "CustomTransforms": lambda d: mx.checkpoint(mx.exp)(d()),
    "Broadcast": lambda d: mx.broadcast_to(d(), [2, *d.shape]),
    "Reshape": lambda d: d().reshape(d.choice([[-1], [2, -1], [d.shape[0], 1, -1], [-1, 4, 2]])),
    "Flatten": lambda d: mx.flatten(d(), first := d.randrange(2), d.randint(first + 1, 2)),
    "Unflatten": lambda d: mx.unflatten(d(), d.shape.index(64), [8, 8]),
    "ExpandDims": lambda d: mx.expand_dims(d(), d.axis()),
    "Squeeze": lambda d: d([*d.shape[:2], 1, d.shape[2]]).squeeze(2),
    "Transpose": lambda d: d().transpose(d.choice([[1, 0, 2], [2, 1, 0], [0, 2, 1]])),
    "Slice": lambda d: d([4, 24, 64])[: d.randint(1, 3), :: d.choice([1, 2, -1]), d.randrange(2) :],
    "Split": lambda d: mx.split(d(), 2, d.shape.index(64)),
    "AsStrided": lambda d: mx.as_strided(d(), [90, 100], d.choice([[10, 1], [1, 3], [0, 1]])),
    "View": lambda d: d([3, 24, 64]).view(d.choice([mx.int8, mx.int16, mx.int32, mx.int64])),
    "Contiguous": lambda d: mx.contiguous(d(), allow_col_major=d.random() < 0.5),
    "Arange": lambda d: mx.arange(5000, dtype=d.dtype),
    "RandomBits": lambda d: mx.random.split(d([2], mx.uint32), 2000),
    "SearchSorted": lambda d: mx.searchsorted(d([2000]), d()),
    "DynamicSlice": lambda d: mx.slice(d(), d.indices([1]), [d.axis()], d.shape),
    "Gather": lambda d: mx.take(d(), d.indices([4, 8]), d.axis()),
    "GatherAxis": lambda d: mx.take_along_axis(d(), d.indices(), d.axis()),
    "ArgReduce": lambda d: mx.argmax(d([3, 24, 64]), d.axis()),
    "Concatenate": lambda d: mx.concatenate([d(), d()], d.axis()),
    "Pad": lambda d: mx.pad(d(), 2),
    "DynamicSliceUpdate": lambda d: mx.slice_update(d(), d(), d.indices([1]), [d.axis()]),
    "Hadamard": lambda d: mx.hadamard_transform(d([3, 24, d.choice([64, 48])])),
    "Scatter": lambda d: d().at[d.indices([8])].add(d([8, *d.shape[1:]])),
    "ScatterAxis": lambda d: mx.put_along_axis(d(), d.indices(), d(), d.axis()),
    "Softmax": lambda d: mx.softmax(d([3, 24, 64]), -1, precise=d.random() < 0.5),
    "LogSumExp": lambda d: mx.logsumexp(d([64, 24, 4]), -1),
    "Scan": lambda d: d.choice([mx.cumsum, mx.cummax, mx.logcumsumexp])(d(), d.axis()),
    "Sort": lambda d: mx.sort(d(), d.axis()),
    "ArgSort": lambda d: mx.argsort(d(), d.axis()),
    "Partition": lambda d: mx.partition(d(), 0, d.axis()),
    "ArgPartition": lambda d: mx.argpartition(d(), 0, d.axis()),
    "Matmul": lambda d: d.matrices(d.choice([1, 48]), 40) @ d.matrices(40, d.choice([1, 32])),
    "AddMM": lambda d: mx.addmm(
        d(d.choice([[32], [48, 32], []])), d.matrices(48, 40), d.matrices(40, 32), 2, d.randrange(2)
    ),
    "SegmentedMM": lambda d: mx.segmented_mm(
        d([48, 40], mx.float32), d([40, 32], mx.float32), d([3, 2], mx.uint32)
    ),
    "GatherMM": lambda d: mx.gather_mm(
        d([8, d.choice([1, 24]), 40], mx.float32),
        d([3, 40, 32], mx.float32),
        rhs_indices=d.indices([8]),
        sorted_indices=d.random() < 0.5,
    ),
    "QQMatmul": lambda d: mx.qqmm(
        d([d.choice([1, 24]), 256]), d([48, 32], mx.uint32), d([48, 16], mx.uint8), mode="nvfp4"
    ),
    "Cholesky": lambda d: mx.linalg.cholesky(d.squares()),
    "Inverse": lambda d: d.choice([mx.linalg.inv, mx.linalg.tri_inv])(d.squares()),
    "Eig": lambda d: d.choice([mx.linalg.eig, mx.linalg.eigvals])(d.squares()),
    "Eigh": lambda d: d.choice([mx.linalg.eigh, mx.linalg.eigvalsh])(d.squares()),
    "LUF": lambda d: mx.linalg.lu_factor(d.squares()),
    "QRF": lambda d: mx.linalg.qr(d.matrices(*d.choices([24, 40, 96], k=2), mx.float32)),
    "SVD": lambda d: mx.linalg.svd(
        d.matrices(*d.choices([24, 40, 96], k=2), mx.float32), compute_uv=d.random() < 0.5
    ),
}


@case("Reduce")
def reduce(draw):
    function = draw.choice([mx.sum, mx.sum, mx.prod, mx.max, mx.any])
    dtype = draw.choice([draw.dtype, draw.dtype, mx.int8, mx.bool_, mx.complex64])
    return function(draw(draw.sample([6, 48, 64], 3), dtype), draw.axes())


COMPILED = [
    (nn.relu, 1),
    (nn.silu, 1),
    (mx.compile(lambda x, y: mx.sin(x) * y), 2),
    (mx.compile(lambda x, y: (mx.sin(x) * y + 1, (mx.cos(x) * y).astype(mx.float32))), 2),
]


@case("Compiled")
def compiled(draw):
    """Each dtype and rank needs a run of the compiler, so there is one of each."""
    function, inputs = draw.choice(COMPILED)
    shapes = [[48, 64], draw.choice([[48, 64], [48, 64], [1, 64]])][:inputs]
    return function(*(draw(shape, mx.float16) for shape in shapes))


@case("BroadcastAxes")
def broadcast_axes(draw):
    return mx.compile(mx.matmul, shapeless=True)(draw([1, 48, 40]), draw([3, 40, 32]))


@case("NumberOfElements")
def number_of_elements(draw):
    return mx.compile(lambda x: mx.mean(x, 0), shapeless=True)(draw([3, 24, 64], mx.float32))


@case("Load")
def load(draw):
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        mx.save(file.name, draw(dtype=mx.float16))
        return mx.load(file.name)


@case("SliceUpdate")
def slice_update(draw):
    x, update = draw([4, 24, 64]), draw(draw.choice([[2, 24, 64], [64], []]))
    if draw.random() < 0.5:
        return x.at[::2].add(update)
    x[1:3] = update
    return x


@case("MaskedScatter")
def masked_scatter(draw):
    x = draw()
    x[draw(dtype=mx.bool_)] = draw(draw.choice([[math.prod(draw.shape)], []]))
    return x


@case("FFT")
def fft(draw):
    function = draw.choice([mx.fft.fftn, mx.fft.ifftn, mx.fft.rfftn, mx.fft.irfftn])
    dtype = mx.float32 if function is mx.fft.rfftn else mx.complex64
    return function(draw([3, 24, 64], dtype), axes=draw.axes())


@case("BlockMaskedMM")
def block_masked(draw):
    dtype = draw.choice([mx.bool_, mx.bool_, mx.float32])
    masks = [draw([2, 2], dtype) if draw.random() < 0.6 else None for _ in range(3)]
    a, b = (draw.matrices(64, 64, mx.float32) for _ in "ab")
    return mx.block_masked_mm(a, b, 32, *masks)


@case("Quantize")
def quantize(draw):
    return mx.quantize(draw([3, 24, 64]), 32)


@case("QuantizedMatmul")
def quantized_matmul(draw):
    weights = draw.packed(*draw.choice([[], [3]]), 64, 64)
    x = draw.matrices(draw.choice([1, 24]), 64)
    return mx.quantized_matmul(x, *weights, transpose=draw.random() < 0.5, group_size=32)


@case("GatherQMM")
def gather_quantized(draw):
    x, weights = draw([8, draw.choice([1, 8]), 64]), draw.packed(3, 64, 64)
    options = {"transpose": draw.random() < 0.5, "sorted_indices": draw.random() < 0.5}
    return mx.gather_qmm(x, *weights, rhs_indices=draw.indices([8]), group_size=32, **options)


@case("Convolution")
def convolution(draw):
    lengths = draw.choice([[200], [12, 16], [5, 6, 7]])
    groups = draw.choice([1, 1, 2, 8]) if len(lengths) < 3 else 1

    def each(*choices):
        return draw.choices(choices, k=len(lengths))

    return mx.conv_general(
        draw([draw.randint(1, 2), *lengths, 8]),
        draw([8, *each(1, 2, 3), 8 // groups]),
        stride=each(1, 1, 2),
        padding=(each(0, 1, 3), each(0, 1)),
        kernel_dilation=each(1, 1, 1, 1, 2),
        input_dilation=each(1, 1, 1, 1, 2),
        groups=groups,
        flip=draw.random() < 0.3,
    )


# A `Send` on rank 0 meets the `Recv` of the same seed on rank 1.
BETWEEN_RANKS = {
    "AllReduce": lambda d: mx.distributed.all_sum(d()),
    "AllGather": lambda d: mx.distributed.all_gather(d()),
    "Send": lambda d: mx.distributed.send(d(), 1),
    "Recv": lambda d: mx.distributed.recv(d.shape, d.dtype, 0),
}
ON_EACH_RANK = f"""
import sys
sys.path += {[str(ROOT / "tests"), str(ROOT / "tests" / "model")]!r}
import mlx.core as mx, test_cpu_rules
rank = mx.distributed.init().rank()
for primitive in ("AllReduce", "AllGather", ["Send", "Recv"][rank]):
    test_cpu_rules.test_no_estimate_is_too_low(primitive)
print("rank", rank, "passed")
"""

# What comes next shows whether the result lies as the rule says.
READERS = [lambda x: x, mx.contiguous, mx.flatten, mx.negative, partial(mx.repeat, repeats=1)]


def built(primitive, seed):
    """Its pending results, and the inputs that are held meanwhile."""
    draw = Draw(seed)
    results = (CASES | BETWEEN_RANKS)[primitive](draw)
    results = list(results) if isinstance(results, list | tuple) else [results]
    is_there = loader.load().settings_of(results[0], primitive) is not None
    # MLX corrupts its heap if a pointwise operation takes over the buffer of LU factors.
    reader = draw.choice(READERS[:3] if primitive == "LUF" else READERS)
    return [x if x.dtype == mx.bool_ else reader(x) for x in results], draw.held, is_there


@pytest.mark.parametrize("primitive", CASES)
def test_no_estimate_is_too_low(primitive):
    was_built = False
    with mx.stream(mx.cpu):
        for seed in range(SEEDS):
            results, _held, is_there = built(primitive, seed)
            was_built |= is_there
            mx.synchronize()
            estimate = pa.estimate(results)
            assert estimate.unknown == []
            assert measured_rise(results) <= estimate.bytes + SCALARS, f"{seed=}"
    assert was_built


@pytest.mark.once
def test_no_estimate_of_a_communication_is_too_low(tmp_path):
    result = on_two_ranks(tmp_path, ON_EACH_RANK)
    assert result.stdout.count("passed") == 2, result.stderr


def test_each_primitive_with_a_rule_has_a_case():
    with_rules = {name for name in installed_primitives() if loader.load().has_rules(name)["cpu"]}
    assert with_rules - {*CASES, *BETWEEN_RANKS} == {"ReduceScatter"}  # MLX's ring has none.
