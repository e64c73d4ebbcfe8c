"""An ordinary training loop. Try it with `pyarray run`, and then with `pyarray run --fit`."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

mx.random.seed(0)
model, optimizer = nn.TransformerEncoder(8, 32, 4, dropout=0.1), optim.AdamW(1e-3)
loss_and_grads = nn.value_and_grad(model, lambda x: (model(x, None) - x).square().mean())

for _ in range(3):
    loss, grads = loss_and_grads(mx.random.normal((4, 128, 32)))
    optimizer.update(model, grads)
    mx.eval(loss, model, optimizer.state)
print("loss", loss.item())
