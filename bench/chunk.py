"""Inference under a budget with `chunk`, against plain evaluation and against pieces cut by hand.

Each case returns the work as it is usually written, and the same cured by hand. The budget is the
peak of the second.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import nullcontext

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import llama

import pyarray as pa

from .measure import Row, compare, peak_row, timed

Work = Callable[[], mx.array]


def ready(*trees: object) -> tuple:
    mx.eval(trees)
    return trees


def by_hand(piece: Callable[[int, int], mx.array], length: int, pieces: int, axis: int) -> mx.array:
    step = -(-length // pieces)
    starts = range(0, length, step)
    return mx.concatenate([ready(piece(i, min(i + step, length)))[0] for i in starts], axis)


def language_model(vocabulary: int) -> llama.Model:
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4}
    sizes |= {"num_hidden_layers": 2, "vocab_size": vocabulary}
    return llama.Model(llama.ModelArgs("llama", rms_norm_eps=1e-5, **sizes))


def last_logits(extra: int = 0) -> tuple[Work, Work]:
    model, text = ready(language_model(32768), mx.random.randint(0, 32768, (1, 512 + extra)))
    head = model.model.embed_tokens.as_linear
    return lambda: model(text)[:, -1], lambda: head(model.model(text)[:, -1])


def loss(extra: int = 0) -> tuple[Work, Work]:
    model, text = ready(language_model(16384), mx.random.randint(0, 16384, (1, 513 + extra)))
    head, targets = model.model.embed_tokens.as_linear, text[:, 1:]

    def cured() -> mx.array:
        (states,) = ready(model.model(text[:, :-1]))

        def piece(start: int, stop: int) -> mx.array:
            return nn.losses.cross_entropy(head(states[:, start:stop]), targets[:, start:stop])

        return by_hand(piece, targets.shape[1], 4, 1)

    return lambda: nn.losses.cross_entropy(model(text[:, :-1]), targets), cured


def overlapping(model: nn.Module, x: mx.array, context: int, scale: int) -> tuple[Work, Work]:
    ready(model, x)

    def piece(start: int, stop: int) -> mx.array:
        first = max(0, start - context)
        made = model(x[:, first : stop + context])
        return mx.contiguous(made[:, (start - first) * scale : (stop - first) * scale])

    return lambda: model(x), lambda: by_hand(piece, x.shape[1], 8, 1)


def image_decoder(extra: int = 0) -> tuple[Work, Work]:
    layers = []
    for a, b in [(8, 32), (32, 16), (16, 16)]:
        layers += [nn.Upsample(2), nn.Conv2d(a, b, 3, padding=1), nn.SiLU()]
        layers += [nn.Conv2d(b, b, 3, padding=1), nn.SiLU()]
    model = nn.Sequential(*layers, nn.Conv2d(16, 3, 3, padding=1))
    return overlapping(model, mx.random.normal((1, 64 + extra, 16, 8)), context=2, scale=8)


def audio_encoder(extra: int = 0) -> tuple[Work, Work]:
    layers = [nn.Linear(1, 16)]
    for _ in range(3):
        layers += [nn.RMSNorm(16), nn.Conv1d(16, 16, 3, padding=1, groups=16)]
        layers += [nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 16)]
    model = nn.Sequential(*layers, nn.Linear(16, 1))
    return overlapping(model, mx.random.normal((1, 160_000 + extra, 1)), context=3, scale=1)


def nearest_points(extra: int = 0) -> tuple[Work, Work]:
    a, b = ready(mx.random.normal((3000 + extra, 3)), mx.random.normal((2500, 3)))

    def piece(start: int, stop: int) -> mx.array:
        return mx.square(a[start:stop, None] - b).sum(-1).argmin(1)

    return lambda: piece(0, len(a)), lambda: by_hand(piece, len(a), 16, 0)


def attention(extra: int = 0) -> tuple[Work, Work]:
    q, k, v = ready(*(mx.random.normal((1, 2, 2304 + extra, 16)) for _ in "qkv"))

    def piece(start: int, stop: int) -> mx.array:
        return mx.softmax(q[:, :, start:stop] @ k.swapaxes(2, 3) / 4, -1) @ v

    return lambda: piece(0, q.shape[2]), lambda: by_hand(piece, q.shape[2], 8, 2)


CASES = {
    "The last token's logits": last_logits,
    "The loss of each token": loss,
    "An image decoder": image_decoder,
    "An audio encoder": audio_encoder,
    "Nearest points": nearest_points,
    "Attention over patches": attention,
}


def run(work: Work, room: int | None = None) -> tuple[float, int]:
    """Its seconds, and how far active memory rose."""
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    with pa.budget(before + room, chunk=True) if room else nullcontext():
        seconds = timed(lambda: mx.eval(work()))()
    return seconds, mx.get_peak_memory() - before


def rows_of(name: str, case: Callable[..., tuple[Work, Work]]) -> Iterator[Row]:
    plain, cured = case()
    room, extras = min(run(cured)[1] for _ in range(3)), itertools.count(1)

    def chunked() -> float:
        return run(plain, room)[0]

    def first() -> float:
        return run(case(next(extras))[0], room)[0]  # A new length is a new graph.

    yield compare(f"{name}, against plain", chunked, lambda: run(plain)[0], 1.25, 9)
    yield compare(f"{name}, against by hand", chunked, lambda: run(cured)[0], 1.1, 9)
    yield peak_row(f"{name}: its rise, against by hand", [run(plain, room)[1]], [room])
    yield compare(f"{name} with planning, against plain", first, lambda: run(plain)[0], None, 3)


def rows() -> Iterator[Row]:
    for name, case in CASES.items():
        yield from rows_of(name, case)
