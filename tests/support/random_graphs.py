"""Seeded random graphs of many kinds of operation."""

import functools
import random

import mlx.core as mx

SIDE = 64


@functools.cache
def other_stream():
    return mx.new_stream(mx.default_device())


def halves_swapped(a, b):
    return mx.concatenate(mx.split(a, 2)[::-1])


def updated(a, b):
    copy = a + 0
    copy[8:24] = b[:16]
    return copy


def quantized(a, b):
    return mx.quantized_matmul(a, *mx.quantize(mx.stop_gradient(b))) / SIDE


def dropped(a, b):
    return a * mx.random.bernoulli(0.9, a.shape)


OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a * mx.sin(b),
    lambda a, b: mx.tanh(a),
    lambda a, b: a @ b.T / SIDE,
    lambda a, b: a.T,
    lambda a, b: a[::-1],
    lambda a, b: a.T.reshape(-1).reshape(SIDE, SIDE),
    lambda a, b: mx.broadcast_to(a[3], a.shape),
    lambda a, b: a - b.mean(0),
    lambda a, b: mx.softmax(a, -1),
    lambda a, b: mx.cumsum(a, 0) / SIDE,
    lambda a, b: a.astype(mx.float16).astype(mx.float32),
    lambda a, b: mx.contiguous(a),
    # No row is picked twice, since a GPU would add up that row's gradient in any order.
    lambda a, b: a[(mx.argmax(mx.stop_gradient(b)) + mx.arange(SIDE)) % SIDE],
    lambda a, b: mx.where(a > b, a, 0.5),
    lambda a, b: mx.fast.rms_norm(a, b[0], 1e-3),
    lambda a, b: mx.stack([a, b, a]).max(0),
    lambda a, b: mx.add(a, b, stream=other_stream()),
    lambda a, b: mx.checkpoint(lambda x, y: mx.sin(x * y))(a, b),
    lambda a, b: a + mx.subtract(*mx.divmod(mx.stop_gradient(b), mx.array(0.3))),
    halves_swapped,
    updated,
    quantized,
    dropped,
]


def build(seed):
    """The results of a graph, and some of its other nodes."""
    choices, held = random.Random(seed), []
    operations = choices.sample(OPERATIONS, choices.randint(4, len(OPERATIONS)))
    if seed % 4:  # Otherwise most would have two streams, and none would be left alone.
        operations = [each for each in operations if "other_stream" not in each.__code__.co_names]
    mx.random.seed(seed)
    inputs = [mx.random.normal((SIDE, SIDE)) for _ in range(3)]
    mx.eval(inputs[: choices.randint(0, 3)])

    def forward(inputs):
        nodes = list(inputs)
        for _ in range(choices.randint(10, 70)):
            latest = choices.choice(nodes[-2:])
            nodes.append(choices.choice(operations)(latest, choices.choice(nodes)))
        held.extend(choices.sample(nodes, choices.randint(0, 3)))
        results = [nodes[-1], *choices.sample(nodes, 2)]
        return sum(node.square().mean() for node in results), results

    results = mx.value_and_grad(forward)(inputs) if choices.random() < 0.7 else forward(inputs)
    return results, held
