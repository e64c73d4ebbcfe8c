"""What a scope costs beside a pinned model, and around a training step."""

import asyncio
import gc
import inspect
import socket
import subprocess
import sys
import threading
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


def small_scope() -> None:
    with pa.scope(include_untracked=True):
        x = mx.ones((8, 8)) * 2
        mx.eval(x)


def beside_threads() -> Iterator[Row]:
    scope = per_call("f()", 300, f=small_scope)

    def handle(connection: socket.socket) -> None:
        with connection:
            while connection.recv(1):
                mx.eval(mx.ones(3) + 1)

    def beside_blocked() -> float:
        pairs = [socket.socketpair() for _ in range(32)]
        threads = [threading.Thread(target=handle, args=(ours,)) for ours, _ in pairs]
        for thread in threads:
            thread.start()
        seconds = scope()
        for thread, (_, theirs) in zip(threads, pairs, strict=True):
            theirs.close()
            thread.join()
        return seconds

    yield compare(
        "A small scope beside 32 blocked threads, against alone", beside_blocked, scope, 1.5
    )
    # Threads that have ended cannot be taken back, so each round has a process for each side.
    work = "A small scope after 500 threads have ended, against after none"
    yield compare(work, partial(after_threads, 500), partial(after_threads, 0), 1.5, 7)


def after_threads(count: int) -> float:
    code = f"""
import threading, timeit, mlx.core as mx, pyarray as pa
{inspect.getsource(small_scope)}
for _ in range({count}):
    (thread := threading.Thread(target=lambda: (mx.ones(3) + 1).tolist())).start()
    thread.join()
print(min(timeit.repeat(small_scope, number=300)) / 300)
"""
    return float(subprocess.check_output([sys.executable, "-c", code]))


def depth() -> Iterator[Row]:
    operation = per_call("x + x", x=mx.ones(4))

    async def nested(awaits: int) -> float:
        return await nested(awaits - 1) if awaits else operation()

    async def request(awaits: int) -> float:
        with pa.scope(include_untracked=True):
            return await nested(awaits)

    work = "`x + x` in a task's scope under 900 awaits, against under 100"
    yield compare(work, lambda: asyncio.run(request(900)), lambda: asyncio.run(request(100)), 1.1)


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
    yield from beside_threads()
    yield from depth()
    yield from beside_a_model()
    yield from training()
