"""Gradients whose temporaries dwarf their weights. Each case gives a function that builds one."""

from operator import itemgetter

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

from support.memory import ready


def gradient_of(model, x):
    ready([model.parameters(), x])
    return lambda: nn.value_and_grad(model, lambda: model(x).square().mean())()


def layers(*more, depth=16):
    block = [lambda: nn.Linear(64, 64), nn.Tanh, *more]
    return nn.Sequential(*[make() for _ in range(depth) for make in block])


def rows():
    return mx.random.normal((1024, 64))


def dropout():
    return gradient_of(layers(lambda: nn.Dropout(0.1)), rows())


def quantized_weights():
    model = layers(lambda: nn.RMSNorm(64), depth=12)
    nn.quantize(model)
    return gradient_of(model, mx.random.normal((256, 64)))


def own_checkpoints():
    halves = [layers(depth=12) for _ in range(2)]
    model = nn.Sequential(*map(nn.utils.checkpoint, halves))
    model.halves = halves
    return gradient_of(model, rows())


class Encoder(nn.TransformerEncoder):
    def __call__(self, x):
        return super().__call__(x, None)


def transformer():
    model = Encoder(6, 16, 2, 32, dropout=0.1, activation=mx.tanh)
    return gradient_of(model, mx.random.normal((4, 64, 16)))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(4, 4, 3, padding=1), nn.GroupNorm(2, 4)

    def __call__(self, x):
        return x + mx.tanh(self.norm(self.convolution(x)))


def residual_network():
    model = nn.Sequential(*[Residual() for _ in range(16)])
    return gradient_of(model, mx.random.normal((4, 32, 32, 4)))


def lstm():
    model = nn.Sequential(nn.LSTM(16, 16), itemgetter(0), nn.LSTM(16, 16), itemgetter(0))
    return gradient_of(model, mx.random.normal((128, 24, 16)))


def gradient_of_a_gradient():
    model, x = ready([layers(depth=10), rows()])
    slope = mx.grad(lambda x: model(x).sum())
    return lambda: nn.value_and_grad(model, lambda: slope(x).square().mean())()


def recurrence():
    keys = ready(0.1 * mx.random.normal((150, 64)))

    def loss(keys):
        state, total = mx.zeros((64, 64)), 0
        for key in keys:
            state = 0.9 * state + (key - (state * key).sum(-1))[:, None] * key
            total = total + (state * key).square().mean()
        return total

    return lambda: mx.grad(loss)(keys)


def clipped_step():
    gradient = gradient_of(model := layers(), rows())

    def step():
        clipped, _ = optim.clip_grad_norm(gradient()[1], 0.01)
        return optim.Adam(1e-3).apply_gradients(clipped, model.parameters())

    return step


def compiled():
    weights, x = ready([[mx.random.normal((64, 64)) / 8 for _ in range(24)], rows()])

    def loss(weights, x):
        for weight in weights:
            x = x @ weight * mx.random.bernoulli(0.9, x.shape)
        return x.sum()

    step = mx.compile(mx.grad(loss), inputs=mx.random.state, outputs=mx.random.state)
    return lambda: step(weights, x)


CASES = [
    dropout,
    quantized_weights,
    own_checkpoints,
    transformer,
    residual_network,
    lstm,
    gradient_of_a_gradient,
    recurrence,
    clipped_step,
    compiled,
]
