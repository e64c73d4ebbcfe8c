"""Under `chunk`, a piece of a sum of floats is added in the order of the whole, or is not cut."""

import os
import random

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from support.backend import ON_GPU
from support.memory import MIB, bits, ready
from support.planning import cut_and_evaluated, fitting

import pyarray as pa

SEEDS = int(os.environ.get("RANDOM_CUTS", "24"))
pytestmark = pytest.mark.skipif(ON_GPU, reason="a GPU also picks its kernel by the size")


def permuted(choices, x):
    return x.transpose(choices.sample(range(x.ndim), x.ndim))


def sliced(choices, x):
    steps = [choices.choice([1, 1, 2, -1]) if length > 2 else 1 for length in x.shape]
    return x[tuple(slice(None, None, step) for step in steps)]


def broadcast(choices, x):
    axis = choices.randint(0, x.ndim)
    return mx.broadcast_to(mx.expand_dims(x, axis), (*x.shape[:axis], 2, *x.shape[axis:]))


def reshaped(choices, x):
    axis = choices.randrange(x.ndim - 1)
    return x.flatten(axis, axis + 1) if x.ndim > 2 else x[:, None]


LAYOUTS = [
    permuted,
    permuted,
    sliced,
    broadcast,
    reshaped,
    lambda choices, x: mx.abs(x),
    lambda choices, x: mx.clip(x, 0.1, 0.9),
    lambda choices, x: x * x,
    lambda choices, x: x + x[:1],
    lambda choices, x: nn.relu(x),
    lambda choices, x: mx.where(x > 0.5, x, 0.3),
    lambda choices, x: mx.contiguous(x, allow_col_major=choices.random() < 0.5),
    lambda choices, x: mx.concatenate([x, x[:1]]),
    lambda choices, x: mx.cummax(x, choices.randrange(x.ndim)),
    lambda choices, x: x.astype(mx.float32),
    lambda choices, x: mx.softmax(x, choices.randrange(x.ndim)),
    lambda choices, x: mx.pad(x, 1),
    lambda choices, x: mx.split(x, [1], -1)[x.shape[-1] > 1],
    lambda choices, x: mx.full(x.shape, x),
    lambda choices, x: mx.as_strided(x, x.shape[::-1]),
    lambda choices, x: x.at[:1].add(1),
    lambda choices, x: x[..., mx.arange(x.shape[-1])],
    lambda choices, x: mx.sort(x, choices.randrange(x.ndim)),
]


def long_sum(seed):
    """Returns the sum, and the bytes of what it adds up."""
    choices = random.Random(seed)
    shape = [choices.choice([1, 2, 3, 9]) for _ in range(choices.randint(1, 3))]
    shape.insert(choices.randint(0, len(shape)), choices.randint(500, 1500))
    dtype = choices.choice([mx.float32, mx.float32, mx.float32, mx.bfloat16, mx.float16])
    x = ready(mx.array(np.random.default_rng(seed).random(shape, np.float32)).astype(dtype))
    for change in choices.choices(LAYOUTS, k=choices.randint(0, 2)):
        x = change(choices, x)
    if choices.random() < 0.5:
        x = mx.stack([x, x, x, x], -1).max(-1)  # Worth cutting, even if the sum is not.
    for change in choices.choices(LAYOUTS, k=choices.randint(1, 4)):
        x = change(choices, x)
    longest = x.shape.index(max(x.shape))
    axes = [k for k in range(x.ndim) if k == longest or choices.random() < 0.4]
    return choices.choice([mx.sum, mx.mean, mx.var])(x, axes), x.nbytes


@pytest.mark.parametrize("parts", [2, 5, 30])
def test_long_sums_of_awkward_layouts_have_the_same_bits(parts):
    cut = 0
    for seed in range(parts, parts + 10 * SEEDS):
        expected, (found, nbytes) = bits(long_sum(seed)[0]), long_sum(seed)
        cut += bool(cut_and_evaluated(found, nbytes // parts))
        assert bits(found) == expected, seed
    assert cut >= 3 * SEEDS


def test_the_means_of_interleaved_channels_are_not_summed_one_dense_channel_at_a_time():
    def means():
        return mx.clip(images, 0.1, 0.2).transpose(0, 3, 1, 2).mean((0, 2, 3))

    images = ready(mx.random.uniform(shape=(8, 256, 256, 3)))
    expected, found = bits(means()), means()
    with fitting(pa.estimate(found, chunk=True).bytes, chunk=True):
        mx.eval(found)
    assert bits(found) == expected


def test_a_sum_that_cannot_be_cut_leaves_the_rest_of_its_graph_to_be():
    def build():
        x = mx.arange(2048)
        return (x[:, None] * x).max(1), mx.abs(columns).sum(0)

    columns = ready(mx.random.uniform(shape=(MIB // 8, 2)))
    expected, found = bits(ready(build())), build()
    with fitting(1.5 * MIB, chunk=True):
        mx.eval(found)
    assert bits(found) == expected
