"""What `pyarray doctor` compares. Run as a module, this prints each estimate over its real peak."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx
from mlx.nn.losses import cross_entropy

from pyarray._base.text import format_bytes
from pyarray._holders import in_flight
from pyarray._peaks.estimate import estimate

OFF = "off"
# An estimate is the most that memory can rise, so it may be further above the peak than below it.
_LOWEST, _HIGHEST = 0.95, 1.25


def _attention(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=0.125, mask="causal")


def _loss(logits: mx.array) -> mx.array:
    return cross_entropy(2 * logits, mx.zeros(len(logits), mx.int32)).sum()


def _with_part_of_a_cache(queries: mx.array, *cache: mx.array) -> mx.array:
    packed, scales, biases = (part[:, :4000] for part in cache)
    return mx.quantized_matmul(queries, packed, scales, biases)


def _decoding(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    """Attend to keys and values that are laid out by token, as in a cross-attention."""
    return mx.fast.scaled_dot_product_attention(q, k.swapaxes(1, 2), v.swapaxes(1, 2), scale=0.125)


def _cases() -> dict[str, tuple[Callable[..., object], list[mx.array]]]:
    """Return the workloads by name. Their shapes choose the Metal kernels that allocate most."""
    heads = [mx.random.normal((1, 4, 1024, 64)) for _ in range(3)]
    cache = mx.quantize(mx.random.normal((8, 4096, 128)))
    clip, kernel = mx.random.normal((1, 4, 48, 48, 128)), mx.random.normal((128, 3, 3, 3, 128))
    token, past = mx.random.normal((4, 8, 1, 64)), mx.random.normal((4, 1500, 8, 64))
    prompt, weights = (mx.random.normal((rows, 1024), mx.float16) for rows in (64, 1024))
    return {
        "attention": (_attention, heads),
        "attention's gradient": (mx.grad(lambda *qkv: _attention(*qkv).sum(), (0, 1, 2)), heads),
        "attention in decoding": (_decoding, [token, past, 2 * past]),
        "cross entropy": (mx.value_and_grad(_loss), [mx.random.normal((512, 8192))]),
        "quantized matmul": (_with_part_of_a_cache, [mx.random.normal((8, 8, 128)), *cache]),
        "short quantized prompt": (mx.quantized_matmul, [prompt, *mx.quantize(weights)]),
        "FFT": (mx.fft.rfft, [mx.random.normal((16, 44100))]),
        "convolution": (partial(mx.conv2d, padding=1), [clip[0], mx.contiguous(kernel[:, 0])]),
        "3D convolution": (partial(mx.conv3d, padding=(0, 1, 1)), [clip, kernel]),
    }


def _line(name: str, function: Callable[..., object], inputs: list[mx.array]) -> str:
    mx.eval(inputs)
    results = function(*inputs)
    in_flight.wait()
    mx.clear_cache()
    before, predicted = mx.get_active_memory(), estimate(results).bytes
    mx.reset_peak_memory()
    mx.eval(results)
    in_flight.wait()
    measured = mx.get_peak_memory() - before
    ratio = predicted / max(1, measured)
    mark = "" if _LOWEST <= ratio <= _HIGHEST else OFF
    return (
        f"{mark:<8}{name:<24}{ratio:6.2f}x  {format_bytes(predicted):>10} for "
        f"{format_bytes(measured)}"
    )


if __name__ == "__main__":
    for name, (function, inputs) in _cases().items():
        print(_line(name, function, inputs), flush=True)
