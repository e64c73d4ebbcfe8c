"""A mixture of experts. Each token needs 2 of the 32 experts in each of 32 layers."""

import tempfile

import mlx.core as mx

LAYERS, EXPERTS, WIDTH = 32, 32, 128


def download(folder: str) -> None:
    for layer in range(LAYERS):
        router = mx.random.normal((WIDTH, EXPERTS))
        expert = mx.random.normal((WIDTH, WIDTH), scale=0.15)
        experts = expert * mx.random.normal((EXPERTS, 1, WIDTH))
        mx.save_safetensors(f"{folder}/{layer}", {"router": router, "experts": experts})


mx.random.seed(0)
with tempfile.TemporaryDirectory() as folder:
    download(folder)
    model = [mx.load(f"{folder}/{layer}.safetensors") for layer in range(LAYERS)]
    mx.eval(model)
    x = mx.ones((1, WIDTH))
    for _ in range(20):
        for layer in model:
            picks = mx.argsort(x @ layer["router"])[0, -2:]
            x = mx.tanh(mx.gather_mm(x, layer["experts"], rhs_indices=picks).sum(0))
        mx.eval(x)
    print(x.sum().item())
