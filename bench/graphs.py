"""Pending graphs of the kinds that people run. Each function returns results and what stays held.

Weights and inputs are evaluated first, so that only the computation is pending.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import AdamW
from mlx_lm.models import llama, mamba, mixtral
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.utils import linear_to_lora_layers

Pending = tuple[Any, Any]

_WORDS = 1024
_TRANSFORMER = {
    "model_type": "test",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "vocab_size": _WORDS,
}


def _forward(model: nn.Module, x: mx.array) -> Pending:
    mx.eval(model, x)
    return model(x), (model, x)


def _prefill(model: nn.Module, length: int = 512) -> Pending:
    prompt, cache = mx.random.randint(0, _WORDS, (1, length)), make_prompt_cache(model)
    mx.eval(model, prompt)
    return [model(prompt, cache=cache), [layer.state for layer in cache]], (model, prompt, cache)


def _training(model: nn.Module, x: mx.array, compiled: bool = False) -> Pending:
    optimizer = AdamW(1e-3)
    optimizer.init(model.trainable_parameters())
    state = [model.state, optimizer.state]
    mx.eval(state, x)

    def step(x: mx.array) -> mx.array:
        value, grads = nn.value_and_grad(model, lambda: model(x).square().mean())()
        optimizer.update(model, grads)
        return value

    run = mx.compile(step, inputs=state, outputs=state) if compiled else step
    return [run(x), state], (x, run)


def _llama() -> nn.Module:
    return llama.Model(llama.ModelArgs(**_TRANSFORMER))


def _text() -> mx.array:
    return mx.random.randint(0, _WORDS, (4, 96))


def transformer_prefill() -> Pending:
    return _prefill(_llama())


def quantized_prefill() -> Pending:
    model = _llama()
    model.set_dtype(mx.float16)
    nn.quantize(model)
    return _prefill(model, 256)


def mixture_of_experts_prefill() -> Pending:
    return _prefill(mixtral.Model(mixtral.ModelArgs(**_TRANSFORMER)), 256)


def state_space_prefill() -> Pending:
    sizes = {"hidden_size": 128, "intermediate_size": 256, "state_size": 16, "conv_kernel": 4}
    options = {"use_bias": False, "use_conv_bias": True, "time_step_rank": 8}
    args = mamba.ModelArgs("mamba", _WORDS, num_hidden_layers=2, **sizes, **options)
    return _prefill(mamba.Model(args), 128)


def transformer_training() -> Pending:
    return _training(_llama(), _text())


def compiled_training() -> Pending:
    return _training(_llama(), _text(), compiled=True)


def training_with_checkpoints() -> Pending:
    class Encoder(nn.TransformerEncoder):
        def __call__(self, x: mx.array) -> mx.array:
            return super().__call__(x, None)

    return _training(Encoder(6, 64, 4, checkpoint=True), mx.random.normal((8, 128, 64)))


def quantized_lora_training() -> Pending:
    model = _llama()
    nn.quantize(model)
    model.freeze()
    linear_to_lora_layers(model, 3, {"rank": 8, "scale": 20.0, "dropout": 0.1})
    return _training(model, _text()[:2])


def lstm_training() -> Pending:
    model = nn.Sequential(nn.LSTM(64, 128), lambda states: states[0], nn.Linear(128, 8))
    return _training(model, mx.random.normal((64, 48, 64)))


def gru_forward() -> Pending:
    return _forward(
        nn.Sequential(nn.GRU(64, 128), nn.GRU(128, 128)), mx.random.normal((64, 96, 64))
    )


def convolutional_training() -> Pending:
    def block(width: int) -> nn.Module:
        convolution = nn.Conv2d(width, 2 * width, 3, padding=1)
        return nn.Sequential(convolution, nn.BatchNorm(2 * width), nn.ReLU(), nn.MaxPool2d(2))

    return _training(nn.Sequential(block(4), block(8)), mx.random.normal((8, 48, 48, 4)))


def image_decoder() -> Pending:
    def block(width: int) -> nn.Module:
        larger = nn.Upsample(2, "linear")
        return nn.Sequential(nn.GroupNorm(4, width), larger, nn.Conv2d(width, width // 2, 3))

    return _forward(nn.Sequential(block(32), block(16)), mx.random.normal((1, 48, 48, 32)))


def spectrogram() -> Pending:
    audio, filters = mx.random.normal((480_000,)), mx.random.uniform(shape=(201, 80))
    mx.eval(audio, filters)
    frames = mx.as_strided(mx.pad(audio, 200), (3000, 400), (160, 1))
    power = mx.abs(mx.fft.rfft(frames * mx.cos(mx.arange(400) / 400))).square()
    return mx.log10(mx.maximum(power @ filters, 1e-10)), (audio, filters)


def nearest_neighbours() -> Pending:
    points = mx.random.normal((768, 8))
    mx.eval(points)
    distances = mx.square(points[:, None] - points).sum(axis=2)
    return points[mx.argpartition(distances, 8, axis=1)[:, :8]], points


GRAPHS: list[Callable[[], Pending]] = [
    transformer_prefill,
    quantized_prefill,
    mixture_of_experts_prefill,
    state_space_prefill,
    transformer_training,
    compiled_training,
    training_with_checkpoints,
    quantized_lora_training,
    lstm_training,
    gru_forward,
    convolutional_training,
    image_decoder,
    spectrogram,
    nearest_neighbours,
]
