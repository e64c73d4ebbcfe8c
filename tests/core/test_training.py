from contextlib import nullcontext

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_flatten

import pyarray as pa


def train(way, compiled):
    mx.random.seed(0)
    layers = nn.Linear(8, 16), nn.BatchNorm(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 1)
    model, optimizer = nn.Sequential(*layers), optim.AdamW(optim.cosine_decay(1e-2, 20))
    loss_and_grads = nn.value_and_grad(model, lambda x: (model(x) - x[:, :1]).square().mean())
    state, history, freed = [model.state, optimizer.state, mx.random.state], [], 0

    def step(x):
        loss, grads = loss_and_grads(x)
        optimizer.update(model, grads)
        return loss

    step = mx.compile(step, inputs=state, outputs=state) if compiled else step
    if way == "tracked":
        pa.track(model, "model")
    with pa.pinned(model, optimizer):
        for i in range(20):
            with pa.scope(include_untracked=way == "plain") if way else nullcontext() as scope:
                x = mx.random.normal((32, 8))
                history.append(step(pa.track(x) if way == "tracked" else x))
            mx.eval(state)
            if way:
                freed += len(scope.result.freed)
                freed += len(pa.sweep(include_untracked=way == "plain").freed) if i % 3 else 0
    return [
        np.array(a).tobytes()
        for _, a in tree_flatten([model.state, optimizer.state])
        if isinstance(a, mx.array)
    ], freed


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("way", ["tracked", "plain"])
def test_scopes_and_sweeps_give_bit_identical_weights(way, compiled):
    (ours, freed), (raw, _) = train(way, compiled), train(None, compiled)
    assert ours == raw and len(raw) > 20 and freed >= 20
