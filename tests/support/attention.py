"""A few layers of attention with a cache, written with none of mlx-lm's names."""

import mlx.core as mx
import mlx.nn as nn

from support.memory import ready

HEADS, WIDTH, STEP = 2, 64, 64


class Memory:
    """Keys and values that are joined on at each step. With a `window`, only the latest stay."""

    def __init__(self, window=None):
        self.parts, self.window = None, window

    def attend(self, queries, *new):
        if self.parts:
            start = STEP - self.window if self.window else 0
            new = [
                mx.concatenate([old[:, :, start:], part], 2)
                for old, part in zip(self.parts, new, strict=True)
            ]
        self.parts = keys, values = new
        return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=0.1)


class PackedMemory:
    """The same at 4 bits."""

    parts = None

    def attend(self, queries, *new):
        new = [mx.quantize(part) for part in new]
        if self.parts:
            pairs = zip(self.parts, new, strict=True)
            new = [[mx.concatenate(each, 2) for each in zip(*pair, strict=True)] for pair in pairs]
        self.parts = keys, values = new
        scores = mx.softmax(mx.quantized_matmul(queries, *keys), -1)
        return mx.quantized_matmul(scores, *values, transpose=False)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = mx.ones(WIDTH)

    def __call__(self, x, memory):
        return x + memory.attend(x[:, :, -1:], x * self.scale, x + self.scale)


def read(make_memory, steps=8, layers=16):
    """Each step's keys and values take 64 KiB in each layer."""
    model, memories = (
        ready([Layer() for _ in range(layers)]),
        [make_memory() for _ in range(layers)],
    )
    for _ in range(steps):
        x = mx.ones((1, HEADS, STEP, WIDTH))
        for layer, memory in zip(model, memories, strict=True):
            x = layer(x, memory)
            ready([x, memory.parts])
