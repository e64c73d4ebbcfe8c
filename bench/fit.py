"""Training under a budget with `fit`, against mlx-lm's `--grad-checkpoint`.

`python -m bench.fit FILE` plots a step's time against its peak.
"""

import itertools
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
from mlx.utils import tree_flatten
from mlx_lm.models import llama
from mlx_lm.tuner.trainer import grad_checkpoint

import pyarray as pa
from pyarray._model import loader

from .measure import Row, compare, peak_row, timed

TOKENS, VOCABULARY = 384, 2048


class Checkpointed(llama.TransformerBlock):
    """`grad_checkpoint` changes a layer's class, so it gets one of its own."""


grad_checkpoint(Checkpointed.__new__(Checkpointed))


class Training:
    def __init__(self, layers: int = 8, *, by_hand: bool = False) -> None:
        sizes = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4}
        sizes |= {"num_hidden_layers": layers, "vocab_size": VOCABULARY}
        self.model = llama.Model(llama.ModelArgs("llama", rms_norm_eps=1e-5, **sizes))
        for layer in self.model.layers if by_hand else ():
            layer.__class__ = Checkpointed
        self.optimizer = optim.AdamW(1e-4)
        self.optimizer.init(self.model.parameters())
        mx.eval(self.model.parameters(), self.optimizer.state)

    def build(self, tokens: int = TOKENS) -> list[object]:
        text = mx.random.randint(0, VOCABULARY, (2, tokens + 1))

        def loss() -> mx.array:
            return nn.losses.cross_entropy(self.model(text[:, :-1]), text[:, 1:]).mean()

        value, gradients = nn.value_and_grad(self.model, loss)()
        self.optimizer.update(self.model, gradients)
        return [self.model.parameters(), self.optimizer.state, value]

    def step(self, room: int | None = None, tokens: int = TOKENS) -> tuple[float, int]:
        """Its seconds, and how far active memory rose."""
        mx.synchronize()
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        with pa.budget(before + room, fit=True) if room else nullcontext():
            seconds = timed(lambda: mx.eval(self.build(tokens)))()
        return seconds, mx.get_peak_memory() - before


def steps() -> Iterator[Row]:
    ours, theirs = Training(), Training(by_hand=True)
    room = min(theirs.step()[1] for _ in range(3))
    work = "A training step at the peak of `--grad-checkpoint`, against that"
    yield compare(work, lambda: ours.step(room)[0], lambda: theirs.step()[0], 1.0, 11)
    yield peak_row(f"{work}: its rise", [ours.step(room)[1]], [room])

    def first(step: Callable[..., tuple[float, int]]) -> Callable[[], float]:
        lengths = itertools.count(TOKENS + 1)  # Each is a new graph.
        return lambda: step(tokens=next(lengths))[0]

    work = "The first such step, planning included"
    yield compare(work, first(partial(ours.step, room)), first(theirs.step), 1.1, 11)


def building(layers: int) -> Callable[[], float]:
    return lambda: timed(Training(layers).build)()


def planning(layers: int, lengths: Iterator[int]) -> Callable[[], float]:
    """All that a budget does before the first stage, for a quarter of the unplanned rise."""
    model = loader.load()

    def run() -> float:
        roots = [array for _, array in tree_flatten(Training(layers).build(next(lengths)))]

        def plan() -> None:
            graph = model.read(roots)
            steps = model.plan(graph, room=model.highest_rise(graph) // 4)["steps"]
            model.begin_plan(graph, steps, roots, [])

        # With no room, `follow` rewires, stops, and reads what is left. Normally nothing is.
        return timed(plan)() - timed(partial(model.read, roots))()

    return run


def rows() -> Iterator[Row]:
    yield from steps()
    new, same = itertools.count(TOKENS), itertools.repeat(TOKENS)
    work = "Planning a 32-layer step, against building its graph"
    yield compare(work, planning(32, new), building(32), 10, 11)
    yield compare("The same with a cached plan", planning(32, same), building(32), 2, 11)
    work = "Planning a 256-layer step, against building its graph"
    yield compare(work, planning(256, new), building(256), 10, 3)


def plot(path: str) -> None:
    import matplotlib.pyplot as plt

    ours, theirs = Training(), Training(by_hand=True)
    held = mx.get_active_memory() // 2
    lowest, plain = pa.estimate(Training().build(), fit=True).bytes * 1.03, ours.step()[1]
    rooms = [int(lowest * (0.9 * plain / lowest) ** (i / 7)) for i in range(8)]
    runs = [ours.step, theirs.step, *(partial(ours.step, room) for room in rooms)]
    rounds = [[run() for run in runs] for _ in range(9)]
    points = [
        (
            (held + max(r[i][1] for r in rounds)) / 2**20,
            statistics.median(r[i][0] / r[0][0] for r in rounds),
        )
        for i in range(len(runs))
    ]
    print(*(f"{peak:.0f} MiB, {time:.2f}x" for peak, time in points), sep="\n")
    figure, axes = plt.subplots(figsize=(6.4, 3.4), layout="constrained")
    axes.plot(*zip(*points[2:], strict=True), "o-", label="--fit, at eight budgets")
    axes.plot(*points[1], "s", label="mlx-lm's --grad-checkpoint")
    axes.plot(*points[0], "kD", label="plain")
    axes.set(xlabel="Peak in MiB, weights and optimizer included", ylabel="Time over plain", xlim=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    plot(sys.argv[1])
