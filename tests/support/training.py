"""A small model, and the usual training step with or without `compile`."""

import mlx.core as mx
import mlx.nn as nn

from support.memory import ready


def linear_layers(count, width=256, dtype=mx.float32):
    """A model that is still lazy."""
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(count)))
    model.set_dtype(dtype)
    return model


def in_turn(model):
    for layer in model.layers:
        ready(layer)
    return model


def train(model, optimizer, x, *, compiled=False, steps=2):
    def step(x):
        loss, gradients = nn.value_and_grad(model, lambda: model(x).square().mean())()
        optimizer.update(model, gradients)
        return loss

    optimizer.init(model.trainable_parameters())
    state = ready([model.state, optimizer.state])
    if compiled:
        step = mx.compile(step, inputs=state, outputs=state)
    for _ in range(steps):
        ready([step(x), state])
