"""Work whose peak is a few large temporaries. Each case returns a function that builds a graph."""

import mlx.core as mx
import mlx.nn as nn

from support.memory import ready

CASES = []


def case(function):
    CASES.append(function)
    return function


def normal(*shape):
    return ready(mx.random.normal(shape, key=mx.random.key(sum(shape))))


def logits_of(batch, length, vocabulary=4096):
    states, head = normal(batch, length, 8), normal(8, vocabulary)
    return lambda: mx.tanh(states) @ head


def classes(*shape):
    return ready(mx.random.randint(0, 4096, shape, key=mx.random.key(0)))


@case
def last_logits():
    logits = logits_of(2, 256)
    return lambda: logits()[:, -1]


@case
def logits_at_each_length():
    logits, lengths = logits_of(3, 200), ready(mx.array([5, 199, 64]))
    return lambda: logits()[mx.arange(3), lengths]


@case
def loss_of_each_token():
    logits, targets = logits_of(2, 257), classes(2, 256)
    return lambda: nn.losses.cross_entropy(logits()[:, :-1], targets)


@case
def loss_and_accuracy_of_a_flattened_batch():
    logits, targets = logits_of(3, 171), classes(3 * 171)

    def build():
        flat = logits().reshape(-1, 4096)
        return nn.losses.cross_entropy(flat, targets).mean(), (flat.argmax(-1) == targets).sum()

    return build


@case
def quantized_head():
    states, head = normal(1, 256, 32), ready(nn.QuantizedLinear(32, 4096, group_size=32))
    return lambda: mx.logsumexp(head(states), -1)


@case
def gradient_through_a_frozen_head():
    states, head, targets = normal(512, 8), normal(8, 4096), classes(512)
    loss = mx.value_and_grad(lambda x: nn.losses.cross_entropy(x @ head, targets).mean())
    return lambda: loss(states)


@case
def nearest_points():
    a, b = normal(900, 3), normal(700, 3)
    return lambda: mx.square(a[:, None] - b).sum(-1).min(1)


@case
def pairs_within_a_distance():
    points = normal(1000, 2)
    return lambda: (mx.abs(points[:, None] - points).max(-1) < 0.5).sum()


@case
def attention_over_patches():
    encoder, patches = ready(nn.TransformerEncoder(2, 8, 2)), normal(1, 901, 8)
    return lambda: encoder(patches, nn.MultiHeadAttention.create_additive_causal_mask(901))


@case
def audio_encoder():
    layers = [nn.Conv1d(1, 16, 10, stride=5), nn.ReLU(), nn.LayerNorm(16)]
    layers += [nn.Conv1d(16, 16, 3, padding=1, groups=16), nn.Linear(16, 64), nn.Tanh()]
    model, samples = ready(nn.Sequential(*layers, nn.Linear(64, 1))), normal(1, 100_003, 1)
    return lambda: model(samples)


@case
def image_decoder():
    layers = [each for _ in "ab" for each in (nn.Upsample(2), nn.Conv2d(8, 8, 3, padding=1))]
    model, latent = ready(nn.Sequential(*layers, nn.Conv2d(8, 1, 3))), normal(1, 45, 40, 8)
    return lambda: model(latent)
