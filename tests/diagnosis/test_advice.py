"""Each piece of advice on a peak is applied, and saves about what it said."""

import re
import types

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from support.memory import MIB, active, peak_of, plain_megabyte, ready

import pyarray as pa
from pyarray._base.text import parse_bytes

CASES = {}


def advised(words, least=0.7):
    """The case takes `applied`, and then saves at least this share of the most that was said."""

    def register(program):
        CASES[program.__name__] = program, words, least

    return register


def stored(rows, dtype):
    return ready(mx.contiguous(mx.full((rows, 1024), 0.5, dtype)))


@advised("drop program() -> pipe.text first")
def an_earlier_stage(applied):
    def program():
        pipe = types.SimpleNamespace(text=nn.Sequential(nn.Linear(1, 1), nn.LayerNorm(1)))
        pipe.text.layers[0].weight, pipe.text.layers[1].bias = (
            stored(1024, mx.float32) for _ in "ab"
        )
        ready(pipe.text.parameters())
        pipe.text = None if applied else pipe.text
        ready(mx.exp(mx.arange(3.0 * MIB)).sum())

    program()


@advised("drop the unused part of program() -> shards[*] first")
def shards_that_are_done_with(applied):
    def program():
        shards = ready([mx.arange(MIB) for _ in range(1 if applied else 4)])
        mx.eval((shards[-1] + 1).sum())

    program()


@advised("evaluate more often: one pending graph", least=0.6)
def a_graph_with_its_batches(applied):
    total = mx.array(0.0)
    for _ in range(3):
        total = total + mx.array(np.ones(MIB, np.float32)).sum()
        mx.eval(total if applied else None)
    mx.eval(total)


@advised("evaluate more often: fix the pending_graph above")
def a_graph_that_grows(applied):
    total = mx.array(0.0)
    for _ in range(16):
        total = total + mx.array(np.ones(MIB // 4, np.float32)).sum()
        mx.eval(total if applied else None)
    mx.eval(total)


@advised("evaluate more often: 8 gradients")
def many_gradients(applied):
    weights = []
    for step in range(8):
        loss = lambda w: mx.sin(w * mx.arange(MIB / 4 + 0.0 * step)).sum()  # noqa: B023, E731
        weights.append(mx.grad(loss)(mx.array(1.0)))
        mx.eval(weights if applied else None)
    mx.eval(weights)


@advised("slice first")
def all_logits(applied):
    states, head = ready([mx.ones((512, 4)), mx.ones((4, 8192))])
    ready(states[-1:] @ head if applied else (states @ head)[-1:])


@advised("chunk or tile the input of")
def one_large_temporary(applied):
    x = ready(mx.arange(2048.0))
    for rows in mx.split(x, 8 if applied else 1):
        ready((rows[:, None] * x).sum())


@advised("make the results smaller", least=0.45)
def a_large_result(applied):
    stored(4096, mx.float16 if applied else mx.float32)


@advised("use a smaller batch", least=0.45)
def activations(applied):
    def loss(x):
        for _ in range(1000):  # More than a GPU gets ahead by.
            x = mx.sin(x)
        return x.sum()

    ready(mx.grad(loss)(ready(mx.arange(2.0 ** (12 if applied else 13)))))


@advised("keep less of each entry in gather() -> kept[*]")
def every_batch(applied):
    def gather():
        kept = [ready(plain_megabyte().max()) if applied else plain_megabyte() for _ in range(12)]
        mx.eval([each.sum() for each in kept])

    gather()


@advised("make use() -> table smaller", least=0.45)
def a_large_table(applied):
    def use():
        table = stored(4096, mx.float16 if applied else mx.float32)
        mx.eval(table[:, :4] + 1)

    use()


def serve(weights):
    """The list that they were loaded into is still there, and is the shorter way to them."""
    model = nn.Module()
    for i, part in enumerate(weights):
        model[f"w{i}"] = part
    mx.eval([part[:, :4] + 1 for part in weights])


@advised("in half precision: 8.0 MiB in place of 16.0 MiB", least=0.98)
def weights_in_float32(applied):
    serve([stored(4096, mx.bfloat16 if applied else mx.float32)])


def quantized():
    return [ready(mx.quantize(stored(128, mx.float16))) for _ in range(64)]


@advised("at 4 bits, with nn.quantize: 4.5 MiB in place of 16.0 MiB", least=0.95)
def weights_in_float16(applied):
    serve(
        [part for parts in quantized() for part in parts] if applied else [stored(8192, mx.float16)]
    )


@advised("use a smaller model", least=0.45)
def quantized_weights(applied):
    serve([stored(2048 if applied else 4096, mx.uint32)])


@advised("in half precision: 8.0 MiB in place of 16.0 MiB", least=0.98)
def weights_beside_a_leak(applied):
    model, history = nn.Module(), []
    model.weight = stored(4096, mx.bfloat16 if applied else mx.float32)
    for _ in range(8):
        history.append(plain_megabyte())
        mx.eval(model.weight[:, :4] + 1)


@advised("fix the growing_container above")
def a_leak(applied):
    history = []
    for _ in range(20):
        history[:] = [*history[: 0 if applied else None], plain_megabyte()]


@pytest.mark.parametrize(("program", "words", "least"), CASES.values(), ids=CASES)
def test_advice_saves_what_it_says(program, words, least):
    mx.clear_cache()
    peak = peak_of(lambda: program(False))
    assert words in peak.advice, peak
    (advice,) = (each for each in peak.advice.split(". Or ") if words in each)
    said = parse_bytes(re.search(r"saves up to (.+?)\)", advice)[1])
    mx.clear_cache()
    saved = peak.bytes - peak_of(lambda: program(True)).bytes
    assert least * said <= saved <= 1.1 * said
    assert "hold less" not in peak.advice


@pytest.mark.parametrize("differentiate", [mx.grad, lambda forward: forward])
def test_checkpoints_are_not_told_to_evaluate_more_often(differentiate):
    def loss(x):
        return sum(mx.checkpoint(lambda y: mx.exp(y[:, None] * y).sum())(x + i) for i in range(8))

    x = ready(mx.arange(512.0) / 512)
    assert "more often" not in peak_of(lambda: mx.eval(differentiate(loss)(x))).advice


def test_after_a_refusal_nothing_is_called_unused():
    def program():
        later_stage = [plain_megabyte() for _ in range(3)]
        with pytest.raises(pa.MemoryBudgetError), pa.budget(active() + MIB, strict=True):
            mx.eval(mx.arange(4 * MIB).sum())
        return later_stage

    peak = peak_of(program)
    assert "drop" not in peak.advice and not any(row.unused for row in peak.held)
