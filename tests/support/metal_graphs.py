"""Graphs whose rises on Metal are known, and that MLX builds alike on Linux and on a Mac.

`GRAPHS[name]()` returns lazy outputs and lazy inputs. The rise is how far active memory goes up
while the outputs are evaluated, once the inputs have been.
"""

import mlx.core as mx
import mlx.nn as nn

GRAPHS = {}
F16, F32, U32 = mx.float16, mx.float32, mx.uint32


def add(name, function, *inputs):
    """An input is a shape, which may end with a dtype other than float16."""

    def build():
        typed = [
            each if each and isinstance(each[-1], mx.Dtype) else (*each, F16) for each in inputs
        ]
        arrays = [mx.zeros(each[:-1], each[-1]) for each in typed]
        return function(*arrays), arrays

    assert name not in GRAPHS, name
    GRAPHS[name] = build


def vjp(function):
    """The gradients of all inputs but the last, which is the cotangent."""
    return lambda *arrays: mx.vjp(function, arrays[:-1], arrays[-1:])[1]


def spent(function):
    """Its first input is a temporary, whose buffer may be taken."""
    return lambda x, *others: function(mx.exp(x), *others)


def swap(x):
    return x.swapaxes(-1, -2)


# Pointwise operations and views.
X = (2048, 2048)
add("pointwise/chain", lambda x: mx.tanh(mx.exp(x) * 2 + 1), X)
add("pointwise/transposed", lambda x, y: mx.exp(x.T) + y, X, X)
add("pointwise/broadcast", lambda x, y: mx.exp(x + y), (2048, 1), (1, 2048))
add("pointwise/strided", lambda x: mx.exp(x[:, ::2]), X)
add("pointwise/widen", spent(lambda x: x.astype(F32)), X)
add("pointwise/narrow", spent(lambda x: x.astype(F16)), (*X, F32))
add("pointwise/same_width", spent(lambda x: x.astype(mx.bfloat16)), X)
add("pointwise/where", spent(lambda x, y: mx.where(y > 0, x, y)), X, X)
add("pointwise/where_scalar", spent(lambda x, y: mx.where(y > 0, x, 0)), X, X)
add(
    "pointwise/where_broadcast",
    spent(lambda x, m: mx.where(m, x, -1e4)),
    (8, 512, 512),
    (512, 512, mx.bool_),
)
add("pointwise/divmod", spent(mx.divmod), X, X)
add("pointwise/complex_abs", mx.abs, (*X, mx.complex64))
add("view/reshape_copy", lambda x: x.T.reshape(-1), X)
add("view/contiguous_slice", spent(lambda x: mx.contiguous(x[:1024])), X)
add("view/reinterpret", lambda x: x.T.view(F32), X)
add("view/as_strided", lambda x: mx.as_strided(x, (4000, 400), (160, 1)) * 2, (1 << 20,))
add("view/repeat", lambda x: mx.repeat(x, 4, axis=1), (1, 8, 1024, 128))
add("random/normal", lambda: mx.random.normal(X, key=mx.random.key(0)))
add(
    "random/categorical",
    lambda x: mx.random.categorical(x, key=mx.random.key(0)),
    (32, 128256, F32),
)
add("random/dropout", lambda x: x * mx.random.bernoulli(0.9, x.shape, key=mx.random.key(0)), X)

# Products.
for m, n, k in [
    (1024, 4096, 4096),
    (1, 4096, 4096),
    (4, 4096, 4096),
    (16, 4096, 4096),
    (64, 4096, 4096),
    (128, 1024, 4096),
    (512, 512, 4096),
    (512, 1024, 4096),
    (64, 64, 65536),
    (256, 256, 16384),
    (2048, 8, 4096),
    (8, 4096, 8192),
    (512, 4096, 14336),
    (2048, 2048, 16384),
]:
    add(f"matmul/{m}x{n}x{k}", lambda a, b: a @ b.T, (m, k), (n, k))
add("matmul/float32_split", mx.matmul, (256, 8192, F32), (8192, 256, F32))
add("matmul/weight_gradient", lambda a, b: a.T @ b, (8192, 512), (8192, 512))
add("matmul/batched", mx.matmul, (16, 256, 1024), (16, 1024, 256))
add("matmul/batch_folded", mx.matmul, (4, 64, 8192), (8192, 256))
add("matmul/batch_broadcast", mx.matmul, (1, 8, 4, 512, 64), (1, 8, 1, 64, 512))
add(
    "matmul/heads",
    lambda q, k: q.swapaxes(1, 2) @ k.transpose(0, 2, 3, 1),
    (2, 512, 8, 64),
    (2, 512, 8, 64),
)
add("matmul/strided", lambda a, b: a[:, ::2] @ b, (2048, 4096), X)
add("matmul/sliced", lambda a, b: a[:, :2048] @ b, (2048, 4096), X)
add("matmul/broadcast_rows", lambda a, b: mx.broadcast_to(a, X) @ b, (1, 2048), X)
add("matmul/broadcast_scalar", lambda a, b: mx.broadcast_to(a, X) @ b, (), X)
add("matmul/addmm", mx.addmm, (2048,), X, X)
add("matmul/addmm_spent", spent(mx.addmm), X, X, X)
add("matmul/addmm_split", mx.addmm, (256,), (256, 8192), (8192, 256))
add("matmul/addmm_folded", mx.addmm, (256,), (4, 64, 8192), (8192, 256))
add(
    "matmul/block_masked", lambda a, b, m: mx.block_masked_mm(a, b, 64, m), X, X, (32, 32, mx.bool_)
)
add("matmul/segmented", mx.segmented_mm, (512, 4096), (4096, 512), (8, 2, U32))
for is_sorted in (False, True):

    def gathered(x, w, i, is_sorted=is_sorted):
        return mx.gather_mm(x, swap(w), rhs_indices=i, sorted_indices=is_sorted)

    kind = "sorted" if is_sorted else "unsorted"
    add(f"gather_mm/{kind}", gathered, (2048, 1, 1024), (8, 2048, 1024), (2048, U32))
    add(
        f"gather_mm/{kind}_shared_rows", gathered, (512, 1, 1, 1024), (8, 2048, 1024), (512, 4, U32)
    )
    add(
        f"gather_mm/{kind}_gradient",
        lambda x, w, i, g, f=gathered: vjp(lambda x, w: f(x, w, i))(x, w, g),
        (2048, 1, 512),
        (8, 1024, 512),
        (2048, U32),
        (2048, 1, 1024),
    )


def packed(*shape):
    """Weights of 4 bits in groups of 64, with their scales and biases."""
    groups = (*shape[:-1], shape[-1] // 64)
    return (*shape[:-1], shape[-1] // 8, U32), groups, groups


for m, n, k in [(1, 4096, 4096), (512, 4096, 4096), (2048, 14336, 4096)]:
    add(f"quantized/{m}x{n}x{k}", mx.quantized_matmul, (m, k), *packed(n, k))
for m, n, k in [(32, 1024, 4096), (64, 4096, 14336), (256, 1024, 4096)]:
    weights, groups = (n, k // 8, U32), (n, k // 64, F32)
    add(f"quantized/float32_{m}x{n}x{k}", mx.quantized_matmul, (m, k, F32), weights, groups, groups)
for m, k in [(1, 4096), (2, 14336), (512, 4096)]:
    add(
        f"quantized/plain_{m}x4096x{k}",
        lambda *a: mx.quantized_matmul(*a, transpose=False),
        (m, k),
        *packed(k, 4096),
    )
add(
    "quantized/transposed_input",
    lambda x, *w: mx.quantized_matmul(x.T, *w),
    (4096, 1024),
    *packed(4096, 4096),
)
add(
    "quantized/sliced_input",
    lambda x, *w: mx.quantized_matmul(x[:, 1:], *w),
    (4, 513, 4096),
    *packed(4096, 4096),
)
add(
    "quantized/last_token",
    lambda x, *w: mx.quantized_matmul(x[:, -1:], *w),
    (32, 64, 4096),
    *packed(32000, 4096),
)
add(
    "quantized/broadcast_input",
    lambda x, *w: mx.quantized_matmul(mx.broadcast_to(x, (1024, 4096)), *w),
    (),
    *packed(4096, 4096),
)
add("quantized/quantize", mx.quantize, (4096, 4096))
add("quantized/quantize_transposed", lambda w: mx.quantize(w.T), (4096, 4096))
for is_sorted in (False, True):

    def gathered(x, i, *w, is_sorted=is_sorted):
        return mx.gather_qmm(x, *w, rhs_indices=i, sorted_indices=is_sorted)

    kind = "sorted" if is_sorted else "unsorted"
    add(f"gather_qmm/{kind}", gathered, (2048, 1, 1024), (2048, U32), *packed(8, 2048, 1024))
    add(
        f"gather_qmm/{kind}_shared_rows",
        gathered,
        (512, 1, 1, 1024),
        (512, 4, U32),
        *packed(8, 2048, 1024),
    )
    add(
        f"gather_qmm/{kind}_few_rows",
        gathered,
        (32, 1, 1, 2048),
        (32, 8, U32),
        *packed(128, 768, 2048),
    )


# Softmax.
add("softmax/plain", lambda x: mx.softmax(x, -1), X)
add("softmax/spent", spent(lambda x: mx.softmax(x, -1, precise=True)), X)
add("softmax/first_axis", lambda x: mx.softmax(x, 0), X)
add("softmax/transposed", lambda x: mx.softmax(x.T, -1), X)
add("softmax/gradient", vjp(lambda x: mx.softmax(x, -1)), X, X)
add("softmax/logsumexp_sliced", lambda x: mx.logsumexp(x[:, :-1], -1), (4, 257, 32000))


# Convolutions.
def conv(name, x, w, function=None, **settings):
    function = function or {3: mx.conv1d, 4: mx.conv2d, 5: mx.conv3d}[len(x)]
    add(name, lambda x, w: function(x, w, **settings), x, w)


def conv_gradient(name, x, w, function=None, **settings):
    function = function or {3: mx.conv1d, 4: mx.conv2d, 5: mx.conv3d}[len(x)]
    gradient = mx.grad(lambda x, w: function(x, w, **settings).square().sum(), (0, 1))
    add(name, gradient, x, w)


conv("conv1d/whisper", (1, 3000, 80), (512, 3, 80), padding=1)
conv("conv1d/odd_channels", (4, 8000, 100), (200, 7, 100), padding=3)
conv("conv1d/odd_channels_short", (1, 256, 1000), (200, 7, 1000), padding=3)
conv("conv1d/depthwise", (2, 2048, 1024), (1024, 4, 1), groups=1024)
conv("conv1d/depthwise_padded", (2, 2048, 1000), (1000, 31, 1), groups=1000, padding=15)
conv("conv1d/grouped", (2, 2048, 768), (768, 128, 48), groups=16, padding=64)
conv("conv1d/grouped_odd", (1, 256, 800), (800, 128, 50), groups=16, padding=64)
conv("conv1d/dilated", (1, 16000, 128), (128, 7, 128), dilation=3, padding=9)
conv("conv1d/transposed", (1, 2000, 512), (256, 16, 512), mx.conv_transpose1d, stride=8, padding=4)
conv(
    "conv1d/transposed_depthwise",
    (1, 8000, 256),
    (256, 12, 1),
    mx.conv_transpose1d,
    stride=2,
    groups=256,
)
conv("conv2d/stem", (8, 224, 224, 3), (64, 7, 7, 3), stride=2, padding=3)
conv("conv2d/small_channels", (8, 56, 56, 64), (64, 3, 3, 64), padding=1)
conv("conv2d/winograd", (1, 128, 128, 512), (512, 3, 3, 512), padding=1)
conv("conv2d/winograd_batch", (32, 14, 14, 256), (256, 3, 3, 256), padding=1)
conv("conv2d/winograd_1024px", (1, 1024, 1024, 128), (128, 3, 3, 128), padding=1)
conv("conv2d/pointwise", (8, 56, 56, 256), (64, 1, 1, 256))
conv("conv2d/strided", (8, 56, 56, 128), (256, 3, 3, 128), stride=2, padding=1)
conv("conv2d/odd_input", (4, 128, 128, 24), (32, 3, 3, 24), padding=1)
conv("conv2d/odd_both", (4, 128, 128, 24), (40, 3, 3, 24), padding=1)
conv("conv2d/odd_tiny", (1, 14, 14, 1000), (200, 3, 3, 1000), padding=1)
conv("conv2d/patches", (8, 224, 224, 3), (768, 16, 16, 3), stride=16)
conv("conv2d/depthwise", (8, 56, 56, 96), (96, 7, 7, 1), groups=96, padding=3)
conv("conv2d/grouped_odd", (8, 56, 56, 256), (256, 3, 3, 8), groups=32, padding=1)
conv(
    "conv2d/transposed",
    (4, 64, 64, 256),
    (128, 4, 4, 256),
    mx.conv_transpose2d,
    stride=2,
    padding=1,
)
conv(
    "conv2d/transposed_grouped",
    (4, 64, 64, 64),
    (64, 4, 4, 1),
    mx.conv_transpose2d,
    stride=2,
    padding=1,
    groups=64,
)
add(
    "conv2d/channels_first",
    lambda x, w: mx.conv2d(x.transpose(0, 2, 3, 1), w, padding=1),
    (8, 64, 56, 56),
    (64, 3, 3, 64),
)
conv("conv3d/padded", (1, 16, 64, 64, 64), (64, 3, 3, 3, 64), padding=1)
conv("conv3d/by_frames", (1, 10, 64, 64, 64), (64, 3, 3, 3, 64), padding=(0, 1, 1))
conv("conv3d/by_frames_winograd", (1, 6, 128, 128, 192), (192, 3, 3, 3, 192), padding=(0, 1, 1))
conv("conv3d/by_frames_wide", (1, 3, 64, 64, 512), (512, 3, 3, 3, 512), padding=(0, 1, 1))
conv("conv3d/odd_channels", (1, 16, 128, 128, 3), (24, 3, 3, 3, 3), padding=1)
conv("conv3d/patches", (1024, 2, 14, 14, 3), (1280, 2, 14, 14, 3), stride=(2, 14, 14))
conv_gradient("conv1d/gradient", (4, 3000, 128), (256, 3, 128), padding=1)
conv_gradient("conv1d/gradient_depthwise", (2, 2048, 1024), (1024, 4, 1), groups=1024)
conv_gradient("conv2d/gradient", (8, 56, 56, 64), (64, 3, 3, 64), padding=1)
conv_gradient("conv2d/gradient_winograd", (8, 28, 28, 128), (128, 3, 3, 128), padding=1)
conv_gradient("conv2d/gradient_strided", (8, 56, 56, 64), (128, 3, 3, 64), stride=2, padding=1)
conv_gradient("conv2d/gradient_depthwise", (8, 56, 56, 96), (96, 7, 7, 1), groups=96, padding=3)
conv_gradient(
    "conv2d/gradient_transposed",
    (4, 32, 32, 128),
    (64, 4, 4, 128),
    mx.conv_transpose2d,
    stride=2,
    padding=1,
)

# Reductions, sorts, scans and transforms.
add("reduce/rows", lambda x: x.sum(-1), (65536, 256))
add("reduce/columns", lambda x: x.sum(0), (64, 65536))
add("reduce/long_columns", lambda x: x.sum(0), (2048, 16384))
add("reduce/long_columns_float32", lambda x: x.sum(1), (8, 1024, 2048, F32))
add("reduce/narrow_columns", lambda x: x.sum(1), (512, 4096, 16))
add("reduce/images", lambda x: x.mean((1, 2)), (64, 56, 56, 256))
add("reduce/all", lambda x: mx.exp(x).sum(), X)
add("reduce/transposed", lambda x: x.transpose(2, 0, 1).sum(-1), (256, 64, 1024))
add("reduce/sliced", lambda x: x[:, :-1].sum(-1), (8192, 1025))
add("reduce/strided", lambda x: x[::2, ::2].max(0), (64, 262144))
add("reduce/broadcast", lambda x: mx.broadcast_to(x, (64, 512, 512)).sum(0), (512, 512))
add("reduce/variance", lambda x: x.var(-1), X)
add("reduce/nothing", spent(lambda x: x.sum(1)), (2048, 1, 2048))
add("reduce/argmax", lambda x: x.T.argmax(-1), (16, 1 << 20))
add("reduce/max_pool", nn.MaxPool2d(3, 2, 1), (8, 112, 112, 64))
add("reduce/average_pool", nn.AvgPool2d(2, 2), (8, 112, 112, 64))
add("sort/short_rows", mx.sort, (4096, 512))
add("sort/long_rows", mx.sort, (32, 128256))
add("sort/argsort", mx.argsort, (32, 128256, F32))
add("sort/first_axis", lambda x: mx.sort(x, 0), (8192, 256))
add("sort/wide_type", mx.sort, (512, 1500, mx.int64))
add("sort/argpartition", lambda x: mx.argpartition(x, 8), (8192, 128))
add("sort/topk", lambda x: mx.topk(x, 40), (32, 128256, F32))
add("scan/plain", lambda x: mx.cumsum(x, -1), X)
add("scan/spent", spent(lambda x: mx.cumsum(x, -1)), X)
add("scan/first_axis", lambda x: mx.cumsum(x, 0), X)
add("scan/strided", lambda x: mx.cumsum(x[:, ::2], -1), X)
add("scan/transposed_reshaped", lambda x: mx.cumsum(x.T, -1).reshape(-1), X)
add("scan/booleans", lambda x: mx.cumsum(x > 0, -1), X)
C64 = mx.complex64
for length in (400, 1024, 1021, 2039, 4096, 16384, 44100, 1 << 20):
    add(f"fft/real_{length}", mx.fft.rfft, ((1 << 22) // length, length, F32))
for length in (1024, 65536, 48000):
    add(f"fft/complex_{length}", mx.fft.fft, ((1 << 21) // length, length, C64))
add("fft/inverse_real", mx.fft.irfft, (4096, 513, C64))
add("fft/inverse_real_long", mx.fft.irfft, (64, 32769, C64))
add("fft/first_axis", lambda x: mx.fft.fft(x, axis=0), (1024, 1024, C64))
add("fft/middle_axis", lambda x: mx.fft.rfft(x, axis=1), (8, 1024, 256, F32))
add("fft/2d", mx.fft.fft2, (8, 512, 512, C64))
add("fft/2d_real", mx.fft.rfft2, (8, 512, 512, F32))
add("hadamard/plain", mx.hadamard_transform, X)
add("hadamard/spent", spent(mx.hadamard_transform), (512, 28 * 512))


# Indexing.
def assign(x, where, value):
    x = x[:]
    x[where] = value
    return x


add("gather/embedding", lambda w, i: w[i], (32000, 1024), (4, 1024, U32))
add("gather/columns", lambda w, i: w[:, i], X, (1024, U32))
add("gather/along_axis", lambda x, i: mx.take_along_axis(x.T, i, -1), X, (2048, 512, U32))
add(
    "gather/gradient",
    lambda w, i, g: vjp(lambda w: w[i])(w, g),
    (32000, 1024),
    (4096, U32),
    (4096, 1024),
)
add("scatter/add", lambda x, i, u: x.at[i].add(u), X, (512, U32), (512, 2048))
add("scatter/spent", spent(lambda x, i, u: x.at[i].add(u)), X, (512, U32), (512, 2048))
add(
    "scatter/along_axis",
    spent(lambda x, i, u: mx.put_along_axis(x, i, u, -1)),
    X,
    (2048, 8, U32),
    (2048, 8),
)
add("scatter/masked", spent(assign), X, (*X, mx.bool_), (2048 * 2048,))
add("slice_update/held", lambda x, u: assign(x, slice(0, 16), u), X, (16, 2048))
add("slice_update/spent", spent(lambda x, u: assign(x, slice(0, 16), u)), X, (16, 2048))
add("slice_update/add", spent(lambda x, u: x.at[:16].add(u)), X, (16, 2048))
add(
    "slice_update/dynamic",
    spent(lambda x, u, i: mx.slice_update(x, u, i, (0,))),
    X,
    (16, 2048),
    (1, mx.int32),
)
add("slice_update/gradient", vjp(lambda x: x[:, :-1]), X, (2048, 2047))
add("concatenate/two", lambda x, y: mx.concatenate([mx.exp(x), y.T], 1), X, X)
add("concatenate/many", lambda x: mx.stack([x * i for i in range(200)]), (256, 256))
add("pad/constant", lambda x: mx.pad(x, 16), X)
add("pad/edge", lambda x: mx.pad(x, 16, "edge"), X)
add("upsample/nearest", nn.Upsample(2), (1, 128, 128, 256))
add("upsample/linear", nn.Upsample(2, "linear"), (1, 128, 128, 256))

# Compiled functions.
H = (2, 16, 1024, 128)
swiglu = mx.compile(lambda a, b: a * mx.sigmoid(a) * b)
add("compiled/swiglu", swiglu, X, X)
add("compiled/spent", spent(swiglu), X, X)
add("compiled/halves", spent(lambda x: swiglu(*mx.split(x, 2, -1))), X)
add("compiled/transposed", spent(lambda x, y: swiglu(x.T, y.T)), X, X)
add("compiled/heads_spent", spent(lambda x: nn.silu(x.swapaxes(1, 2))), H)
add("compiled/heads_reshaped", lambda x: nn.silu(x.swapaxes(1, 2)).reshape(-1), H)
add("compiled/broadcast", spent(swiglu), X, (2048,))
add(
    "compiled/two_outputs",
    spent(mx.compile(lambda x, y: (mx.sin(x) * y + 1, mx.cos(x) * y + 2))),
    X,
    X,
)
add("compiled/gelu_gradient", vjp(nn.gelu), X, X)
