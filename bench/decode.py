"""A real model decoding, with a scope around every token."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext

import mlx.core as mx
from mlx_lm import load
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import make_prompt_cache

import pyarray as pa

from .measure import MODEL, Row, compare, peak_row

TOKENS = 8


def decoding() -> Iterator[Row]:
    model, tokenizer = load(MODEL)
    prompt = mx.array(tokenizer.encode("The history of Rome begins"))
    peaks, texts = {}, set()

    def decode(around: Callable[[], AbstractContextManager]) -> float:
        mx.synchronize()
        mx.reset_peak_memory()
        steps = generate_step(prompt, model, max_tokens=TOKENS + 1)
        with pa.pinned(model, steps):
            tokens = [next(steps)[0]]
            start = time.perf_counter()
            for _ in range(TOKENS):
                with around():
                    tokens.append(next(steps)[0])
            total = time.perf_counter() - start
        mx.synchronize()
        peaks.setdefault(around, []).append(mx.get_peak_memory())
        texts.add(tuple(tokens))
        return total / TOKENS

    def scope() -> AbstractContextManager:
        return pa.scope(include_untracked=True)

    work = "Decode, an `include_untracked` scope per token"
    row = compare(f"{work}: time", lambda: decode(scope), lambda: decode(nullcontext), 1.02, 11)
    if len(texts) > 1:
        raise SystemExit("Scopes changed the tokens.")
    yield row
    yield peak_row(f"{work}: peak memory", peaks[scope], peaks[nullcontext])


def graph_time(tracked: bool, include_untracked: bool | None) -> Callable[[], float]:
    """The time to build one token's graph, which is what a fast GPU would wait for."""
    model = load(MODEL)[0]
    cache, token = make_prompt_cache(model), mx.array([[1]])
    if tracked:
        pa.track([model, token])

    def run() -> float:
        with pa.pinned(model, cache):
            start = time.perf_counter()
            if include_untracked is None:
                logits = model(token, cache=cache)
            else:
                with pa.scope(include_untracked=include_untracked) as scope:
                    logits = scope.keep(model(token, cache=cache))
            seconds = time.perf_counter() - start
        mx.eval(logits)
        return seconds

    return run


def rows() -> Iterator[Row]:
    yield from decoding()
    for tracked, way in ((True, "tracked, in a scope"), (False, "in an `include_untracked` scope")):
        ours, theirs = graph_time(tracked, not tracked), graph_time(False, None)
        yield compare(f"Building a token's graph {way}", ours, theirs, None, added=True)
