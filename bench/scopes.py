"""What a scope costs beside a pinned model, and around a training step."""

import gc
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
from mlx_lm import load

import pyarray as pa

from .measure import MODEL, Row, compare, peak_row, per_call, timed


def one_array(x: pa.Array) -> None:
    with pa.scope():
        y = x + x
    if y.valid:
        raise SystemExit("The scope did not free its array.")


def beside_a_model() -> Iterator[Row]:
    model, x = load(MODEL)[0], pa.from_value(1.0)
    scope = per_call("f(x)", 300, f=one_array, x=x)

    def crowded() -> float:
        others = [[] for _ in range(1_000_000)]
        gc.collect()
        return (scope(), others)[0]

    with pa.pinned(model, x):
        work = "A scope that frees one array, a model pinned, against `model.parameters()`"
        yield compare(work, scope, per_call("f()", 50, f=model.parameters), 0.5)
        work = "The same scope with a million other objects alive, against without"
        yield compare(work, crowded, lambda: (gc.collect(), scope())[1], 1.2, 7)


def training() -> Iterator[Row]:
    model = nn.TransformerEncoder(num_layers=2, dims=128, num_heads=4)
    optimizer, batch, peaks = optim.AdamW(1e-4), mx.random.normal((4, 64, 128)), {}
    loss_and_grads = nn.value_and_grad(model, lambda x: model(x, None).square().mean())
    state = [model.state, optimizer.state]

    @partial(mx.compile, inputs=state, outputs=state)
    def step(x: mx.array) -> mx.array:
        loss, grads = loss_and_grads(x)
        optimizer.update(model, grads)
        return loss

    def train(scoped: bool) -> None:
        mx.reset_peak_memory()
        for _ in range(3):
            with pa.scope(include_untracked=True) if scoped else nullcontext() as scope:
                loss = scope.keep(step(batch)) if scoped else step(batch)
            mx.eval(state, loss)
        peaks.setdefault(scoped, []).append(mx.get_peak_memory())

    with pa.pinned(model, optimizer):
        work = "A compiled training step in an `include_untracked` scope"
        ours, theirs = (timed(partial(train, scoped), 3) for scoped in (True, False))
        yield compare(f"{work}: time", ours, theirs, 1.03, 31)
        yield peak_row(f"{work}: peak memory", peaks[True], peaks[False])


def rows() -> Iterator[Row]:
    yield from beside_a_model()
    yield from training()
