"""A real model decoding, with a scope around every token."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext

import mlx.core as mx
from mlx_lm import load
from mlx_lm.generate import generate_step

import pyarray as pa

from .measure import MODEL, Row, compare, duration

TOKENS = 16


def rows() -> Iterator[Row]:
    model, tokenizer = load(MODEL)
    prompt = mx.array(tokenizer.encode("The history of Rome begins"))
    peaks, texts, in_scope = {}, set(), []

    def decode(around: Callable[[], AbstractContextManager]) -> float:
        mx.synchronize()
        mx.reset_peak_memory()
        steps = generate_step(prompt, model, max_tokens=TOKENS + 1)
        with pa.pinned(model, steps):
            tokens = [next(steps)[0]]
            start, in_model = time.perf_counter(), 0.0
            for _ in range(TOKENS):
                with around():
                    in_model -= time.perf_counter()
                    tokens.append(next(steps)[0])
                    in_model += time.perf_counter()
            total = time.perf_counter() - start
        mx.synchronize()
        peaks[around] = mx.get_peak_memory()
        texts.add(tuple(tokens))
        if around is scope:
            in_scope.append((total - in_model) / TOKENS)
        return total / TOKENS

    def scope() -> AbstractContextManager:
        return pa.scope(include_untracked=True)

    work = "Decode, an `include_untracked` scope per token"
    row = compare(f"{work}: time", lambda: decode(scope), lambda: decode(nullcontext), 1.15, 7)
    if len(texts) > 1:
        raise SystemExit("Scopes changed the tokens.")
    yield row._replace(detail=f"{row.detail}; {duration(min(in_scope))} to enter and leave")
    detail = " against ".join(f"{peaks[way] / 2**20:.1f} MiB" for way in (scope, nullcontext))
    yield Row(f"{work}: peak memory", peaks[scope] / peaks[nullcontext], 1.01, detail)
