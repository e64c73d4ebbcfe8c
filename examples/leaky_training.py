"""A training loop with a common leak. Find it with `pyarray run examples/leaky_training.py`."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

model, optimizer = nn.Linear(256, 1), optim.SGD(1e-3)
loss_and_grads = nn.value_and_grad(model, lambda x: model(x).square().mean())
input_scale = mx.array(0.0)

for _ in range(100):
    batch = mx.random.normal((1024, 256))
    loss, grads = loss_and_grads(batch)
    optimizer.update(model, grads)
    input_scale = 0.9 * input_scale + 0.1 * batch.abs().max()
    mx.eval(model, optimizer.state)
