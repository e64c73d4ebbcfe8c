"""A real model decoding, with a scope around every token."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import mlx.core as mx
from mlx_lm import load
from mlx_lm.generate import generate_step, generation_stream
from mlx_lm.models.cache import make_prompt_cache

import pyarray as pa

from .measure import MODEL, Row, compare, peak_row


def decoding() -> Iterator[Row]:
    model, tokenizer = load(MODEL)
    prompt = mx.array(tokenizer.encode("The history of Rome begins"))
    tokens, peaks = defaultdict(list), defaultdict(list)

    def per_token(scoped: bool) -> Callable[[], float]:
        """Two generators take turns, so that both meet the same noise."""
        steps = generate_step(prompt, model)
        pa.pin(model, steps)
        next(steps)

        def run() -> float:
            mx.synchronize(generation_stream)
            mx.reset_peak_memory()
            start = time.perf_counter()
            with pa.scope(include_untracked=True) if scoped else nullcontext():
                tokens[scoped].append(next(steps)[0])
            mx.synchronize(generation_stream)
            peaks[scoped].append(mx.get_peak_memory())
            return time.perf_counter() - start

        return run

    work = "Decode, an `include_untracked` scope per token"
    yield compare(f"{work}: time", per_token(True), per_token(False), 1.02, 101)
    yield peak_row(f"{work}: peak memory", peaks[True], peaks[False])
    pa.unpin(model, model)
    if tokens[True] != tokens[False]:
        raise SystemExit("Scopes changed the tokens.")


def budgets() -> Iterator[Row]:
    """Each round is a few tokens, so that arming the budget weighs as little as in a server."""
    model, tokenizer = load(MODEL)

    def tokens(around: Callable[[], AbstractContextManager]) -> Callable[[], float]:
        steps = generate_step(mx.array(tokenizer.encode("The history of Rome begins")), model)

        def run() -> float:
            with around():
                start = time.perf_counter()
                for _ in range(4):
                    next(steps)
                mx.synchronize(generation_stream)
                return (time.perf_counter() - start) / 4

        return run

    kinds = {"budget": {}, "strict budget": {"strict": True}, "budget with `fit`": {"fit": True}}
    for kind, options in kinds.items():
        ours = tokens(partial(pa.budget, "4 GiB", **options))
        yield compare(f"Decode under a {kind}", ours, tokens(nullcontext), 1.02, 31)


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
    yield from budgets()
    for tracked, way in ((True, "tracked, in a scope"), (False, "in an `include_untracked` scope")):
        ours, theirs = graph_time(tracked, not tracked), graph_time(False, None)
        yield compare(
            f"Building a token's graph {way}", ours, theirs, 1.15 if tracked else 1.1, added=True
        )
