"""A seeded random operation for each rule of cuts."""

import random
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from support.memory import ready

RULES = {}


def rule(build):
    """The case takes a `Draw`, which gives it pending inputs that are worth cutting."""
    RULES[build.__name__] = build
    return build


def large(array):
    """The same values, by way of an array four times as large."""
    return mx.contiguous(mx.broadcast_to(array[..., None], (*array.shape, 4))).max(-1)


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.numbers = np.random.default_rng(seed)
        self.is_exact = True

    def shape(self, least=2, most=4):
        shape = [self.choice([1, 2, 3, 5, 7]) for _ in range(self.randint(least, most))]
        shape[self.randrange(len(shape))] = self.randint(17, 40)
        return shape

    def whole_numbers(self, shape, dtype=mx.int32, least=-9, most=9):
        return ready(mx.array(self.numbers.integers(least, most + 1, shape)).astype(dtype))

    def ints(self, shape=None):
        return large(self.whole_numbers(shape or self.shape()))

    def exact(self, shape):
        """Floats whose sums and products are not rounded."""
        return large(self.whole_numbers(shape, mx.float32))

    def floats(self, shape=None):
        self.is_exact = False
        return large(mx.array(self.numbers.normal(size=shape or self.shape()).astype(np.float32)))

    def short_axis(self, array):
        return self.choice([k for k, n in enumerate(array.shape) if n < max(array.shape)] or [0])

    def part(self, length, steps=(1,)):
        start = self.randrange(length)
        stop, step = self.randint(start + 1, length), self.choice(steps)
        return slice(start, stop, step) if step > 0 else slice(stop - 1, start - length - 1, step)


@rule
def pointwise(draw):
    x = draw.ints()
    y = draw.ints([draw.choice([1, n]) for n in x.shape[draw.randrange(x.ndim) :]])
    return mx.where(x > y, mx.stop_gradient(-x), mx.full(x.shape, y) * x).astype(mx.int16)


@rule
def two_results(draw):
    quotient, remainder = mx.divmod(mx.abs(draw.ints()), 4)
    return quotient - remainder


@partial(mx.compile, shapeless=True)
def sum_and_product(x, y):
    total = x + y
    return total, total * x - y


@rule
def compiled(draw):
    x = draw.ints([draw.randint(17, 40), draw.randint(2, 5)])
    return mx.subtract(*sum_and_product(x, draw.ints(x.shape[1:])))


@rule
def broadcast(draw):
    x = draw.ints()
    return mx.broadcast_to(x, [2] + [draw.randint(1, 3) if n == 1 else n for n in x.shape])


@rule
def transpose(draw):
    x = draw.ints()
    return x.transpose(draw.sample(range(x.ndim), x.ndim))


@rule
def reshape(draw):
    def grouped(shape=(1,)):
        for factor in factors:
            shape = (*shape, factor) if draw.random() < 0.5 else (*shape[:-1], shape[-1] * factor)
        return shape

    factors = draw.shape(3, 5)
    return draw.ints(grouped()).reshape(grouped())


@rule
def flatten_and_squeeze(draw):
    x = draw.ints(draw.shape(3, 4))
    first = draw.randrange(x.ndim - 1)
    flat = mx.expand_dims(mx.flatten(x, first, first + 1), 0).squeeze(0)
    return mx.unflatten(flat, first, x.shape[first : first + 2][::-1])


@rule
def slices(draw):
    x = draw.ints()
    steps = (1, 2, 3, -1, -2)
    return x[tuple(draw.part(n, steps) if n > 7 else slice(None, None, -1) for n in x.shape)]


@rule
def split(draw):
    shape = draw.shape()
    shape[axis := draw.randrange(len(shape))] *= 3
    a, _, c = mx.split(draw.ints(shape), 3, axis)
    return a - c


@rule
def concatenate(draw):
    shape = draw.shape()
    axis = draw.randrange(len(shape))
    lengths = [shape[axis], *draw.choices([0, 1, 4], k=2)]
    shapes = [[*shape[:axis], n, *shape[axis + 1 :]] for n in draw.sample(lengths, 3)]
    parts = [draw.ints(each) if each == shape else draw.whole_numbers(each) for each in shapes]
    return mx.concatenate(parts, axis)


@rule
def pad(draw):
    x = draw.ints()
    widths = [(draw.randint(0, 2), draw.randint(0, 2)) for _ in x.shape]
    return mx.pad(x, widths, constant_values=7)


@rule
def view(draw):
    return draw.ints().view(mx.int8)


@rule
def reduction(draw):
    x = draw.ints()
    function = draw.choice([mx.sum, mx.max, mx.min, mx.prod, mx.any, mx.all, mx.argmax])
    return function(x, draw.short_axis(x), keepdims=draw.random() < 0.5)


@rule
def along_an_axis(draw):
    x = draw.ints()
    backwards = partial(mx.cumsum, reverse=True, inclusive=False)
    function = draw.choice([mx.sort, mx.argsort, mx.cummax, backwards, partial(mx.topk, k=1)])
    return function(x, axis=draw.short_axis(x))


@rule
def transforms(draw):
    x = draw.floats([*draw.shape(1, 2), 8])
    return mx.fft.irfft(mx.fft.rfft(mx.hadamard_transform(x)) * 2, n=8)


@rule
def softmax(draw):
    x = draw.floats()
    axis = draw.short_axis(x)
    return mx.softmax(x, axis) + mx.logsumexp(x, axis, keepdims=True)


@rule
def norms(draw):
    x, weight = draw.floats([*draw.shape(1, 3), 6]), draw.whole_numbers([6], mx.float32)
    return mx.fast.layer_norm(mx.fast.rms_norm(x, weight, 1e-5), weight, weight, 1e-2)


@rule
def cross_entropy(draw):
    logits = draw.floats([*draw.shape(1, 2), 11])
    targets = draw.whole_numbers(logits.shape[:-1], least=0)
    return nn.losses.cross_entropy(logits, targets, label_smoothing=draw.choice([0, 0.1]))


@rule
def gather(draw):
    x = draw.ints(draw.shape(3, 4))
    length = x.shape[axis := draw.short_axis(x)]
    indices = draw.whole_numbers([2, 3][: draw.randint(0, 2)], least=-length, most=length - 1)
    return mx.take(x, indices, axis)


@rule
def gather_by_large_indices(draw):
    table, shape = draw.whole_numbers([19, 3, 19]), draw.shape(1, 2)
    return table[draw.ints(shape), :, draw.ints(shape[-1:])]


@rule
def take_and_put_along_an_axis(draw):
    x = draw.ints()
    shape = list(x.shape)
    shape[axis := draw.short_axis(x)] = 1
    indices = draw.whole_numbers(shape, least=0, most=x.shape[axis] - 1)
    return mx.put_along_axis(x, indices, mx.take_along_axis(x, indices, axis) * 3, axis)


@rule
def matmul(draw):
    *batch, rows, columns = draw.shape()
    inner = draw.randint(1, 6)
    a, b = (
        draw.whole_numbers([*draw.choice([batch, [], [1] * len(batch)]), *matrix], mx.float32)
        for matrix in ([rows, inner], [inner, columns])
    )
    a, b = (large(a), b) if rows > columns else (a, large(b))
    return a @ b if draw.random() < 0.5 else mx.addmm(draw.whole_numbers([columns]), a, b, 2, 3)


@rule
def quantized_matmul(draw):
    shape, transpose = draw.shape(1, 3), draw.random() < 0.7
    batch = shape[:-1] if draw.random() < 0.5 else []
    matrix = [draw.choice([5, 32, 70]), 64] if transpose else [64, 32]
    options = draw.choice([{"bits": 4}, {"bits": 3}, {"bits": 8}, {"mode": "mxfp4"}])
    weights = ready(mx.quantize(draw.floats([*batch, *matrix]), group_size=32, **options))
    x = draw.floats([*shape, 64])
    return mx.quantized_matmul(x, *weights, transpose=transpose, group_size=32, **options)


@rule
def attention(draw):
    batch, heads, length = draw.randint(1, 2), draw.choice([1, 2, 4]), draw.randint(17, 40)
    keys, values = ready([draw.floats([batch, max(1, heads // 2), length, 4]) for _ in "kv"])
    mask = draw.choice([None, "causal", draw.whole_numbers([length, length], mx.float32)])
    queries = draw.floats([batch, heads, length, 4])
    return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=0.5, mask=mask)


@rule
def upsample(draw):
    x = draw.floats([draw.randint(1, 2), *draw.shape(1, 2), 3])
    return nn.Upsample(*draw.choice([(2, "nearest"), (3, "nearest"), (1.5, "linear")]))(x)


@rule
def convolution(draw):
    lengths = [draw.randint(30, 70), *draw.choices([7, 12], k=draw.randint(0, 2))]
    draw.shuffle(lengths)
    groups = draw.choice([1, 2]) if len(lengths) < 3 else 1

    def each(*choices):
        return draw.choices(choices, k=len(lengths))

    return mx.conv_general(
        draw.exact([draw.choice([1, 1, 3]), *lengths, 2]),
        draw.whole_numbers([2, *each(1, 2, 3), 2 // groups], mx.float32),
        stride=each(1, 1, 2, 3),
        padding=(each(0, 1, 3), each(0, 1, 3)),
        kernel_dilation=each(1, 1, 1, 2),
        input_dilation=each(1, 1, 1, 2, 3),
        groups=groups,
        flip=draw.random() < 0.3,
    )
