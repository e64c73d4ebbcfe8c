"""What mlx-lm's `generate` needs for a prompt, which it reads in steps."""

import functools
from typing import Any, NamedTuple

import mlx.core as mx

from pyarray._model import loader
from pyarray._model.interface import Graph, Kind, Largest, Needs
from pyarray._peaks.moment import too_large

from . import loops
from .answer import Need
from .building import arrays_in, blank, handles, mlx_lm
from .laziness import lazily
from .most_that_fits import CACHE_GRAIN

# That of `mlx_lm.generate --kv-group-size`.
_KV_GROUP = 64


class _Step(NamedTuple):
    peak_bytes: int
    highs: dict[Kind, int]
    cache_bytes: int
    largest: Largest | None
    unknown: list[str]


class Prompts:
    def __init__(self, model: Any, batch_size: int, kv_bits: int | None, step: int | None) -> None:
        self._model, self._batch_size, self._kv_bits = model, batch_size, kv_bits
        self._generate, self._caches = mlx_lm("generate"), mlx_lm("models.cache")
        self._replay, self._weights = loader.load(), arrays_in(model.parameters())
        self.step: int = step or self._generate.DEFAULT_PREFILL_STEP_SIZE
        self.quantized_from: int = self._generate.DEFAULT_QUANTIZED_KV_START
        self._sample: list[Any] = []
        self._short = loops.short_length(self._nodes_for)
        self._replayed = functools.cache(self._replay_step)

    def need(self, tokens: int) -> Need:
        """Return the memory that reading this many tokens needs.

        The last token is a step of its own. Of the other steps, only a few can be the highest.
        """
        *_, last = starts = range(0, tokens - 1, self.step) or [0]
        chosen = {*starts[-2:]} if (tokens - 1) % self.step else {last}
        # While the cache grows, or is being quantized, it is there twice.
        last_growth = max(0, tokens - 2) // CACHE_GRAIN * CACHE_GRAIN
        for token in (last_growth, self.quantized_from - 1 if self._kv_bits else last):
            chosen.add(min(last, token // self.step * self.step))
        lengths = {start: min(self.step, tokens - 1 - start) for start in chosen if tokens > 1}
        steps = [self._step(start, length) for start, length in lengths.items()]
        steps.append(self._step(tokens - 1, 1, samples=True))
        buffers = [step.largest for step in steps if step.largest]
        return Need(
            peak_bytes=max(step.peak_bytes for step in steps),
            cache_bytes=steps[-1].cache_bytes,
            unknown=sorted({name for step in steps for name in step.unknown}),
            too_large=too_large(max(buffers, key=lambda buffer: buffer["bytes"], default=None)),
            extrapolated=not all(loops.is_affordable(n, self._short) for n in lengths.values()),
        )

    def offloaded(self, tokens: int) -> list[Needs]:
        """Return what a step of this prompt, and then a new token, would need of the weights."""
        found = []
        for length in (min(tokens, self._short or self.step), 1):
            with lazily(self._weights):
                logits = self._forward(length, self._caches.make_prompt_cache(self._model))
            outline = self._replay.outline([logits])
            assert outline
            found.append(self._replay.forecast(outline, [logits]))
        return found

    def _step(self, start: int, length: int, *, samples: bool = False) -> _Step:
        if not self._short or loops.is_affordable(length, self._short):
            return self._replayed(self._as_good_as(start), length, 0, samples)

        def last_of_it(tokens: int) -> _Step:
            """Replay only the step's last tokens.

            They meet as many keys as the whole step would, so their scores grow in a straight line.
            """
            left_out = length - tokens if self._keeps_tokens else 0
            return self._replayed(self._as_good_as(start) + left_out, tokens, left_out, False)

        peak = loops.extrapolated(lambda n: last_of_it(n).highs, self._short, length, degree=1)
        return last_of_it(self._short)._replace(peak_bytes=peak)

    @property
    def _keeps_tokens(self) -> bool:
        return any(type(cache) is not self._caches.ArraysCache for cache in self._sample)

    def _as_good_as(self, start: int) -> int:
        return start if self._keeps_tokens else min(start, self.step)

    def _nodes_for(self, tokens: int) -> int:
        cache = self._caches.make_prompt_cache(self._model)
        with lazily(self._weights):
            logits = self._forward(tokens, cache)
        self._sample = self._flat(cache)
        return self._replay.count_nodes(self._read([[logits]]))

    def _replay_step(self, start: int, length: int, left_out: int, samples: bool) -> _Step:
        cache = self._caches.make_prompt_cache(self._model)
        with lazily(self._weights):
            for each in self._flat(cache) if left_out else ():
                _stretch(each, left_out)
            # In a deep model, what the step before left in one layer is next to nothing.
            rehearsed = 0 if self._short == loops.SHORTEST else length
            stages = self._skip(start, cache, rehearsed) if start else []
            stages.append(self._sampled(cache) if samples else self._prefill(length, cache))
        graph = self._read(stages)
        *_, stage = self._replay.stages(graph)
        held = sum(array.nbytes for array in _state(cache))
        highs, unknown = dict(stage["highs"]), self._replay.unknown(graph)
        return _Step(max(highs.values()), highs, held, stage["largest"], unknown)

    def _read(self, stages: list[list[mx.array]]) -> Graph:
        graph = self._replay.read([], resident=self._weights, stages=stages)
        assert graph
        return graph

    def _forward(self, tokens: int, cache: list[Any]) -> mx.array:
        logits: mx.array = self._model(mx.zeros((self._batch_size, tokens), mx.int32), cache=cache)
        return logits

    def _quantize(self, cache: list[Any]) -> None:
        self._generate.maybe_quantize_kv_cache(cache, self.quantized_from, _KV_GROUP, self._kv_bits)

    def _prefill(self, tokens: int, cache: list[Any]) -> list[mx.array]:
        self._forward(tokens, cache)
        self._quantize(cache)
        return _state(cache)

    def _sampled(self, cache: list[Any]) -> list[mx.array]:
        logits = self._forward(1, cache)[:, -1, :]
        self._quantize(cache)
        chances = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
        return [chances.argmax(axis=-1), chances]

    def _skip(self, tokens: int, cache: list[Any], rehearsed: int) -> list[list[mx.array]]:
        """Return stages that leave the cache as this many tokens would.

        A window keeps the last step. A recurrent state can be a view of all that its step read, so
        the model itself reads the last `rehearsed` tokens. The rest is put straight into the
        caches, if they are plain ones.
        """
        last = (tokens - 1) % self.step + 1
        kinds, state = {type(each) for each in self._sample}, self._caches.ArraysCache
        if not kinds <= {state, self._caches.KVCache, self._caches.RotatingKVCache}:
            return [self._prefill(length, cache) for length in (tokens - last, last) if length]
        rehearsed *= state in kinds and tokens >= self.step
        lengths = [tokens - rehearsed] if rehearsed else [tokens - last, last]
        for each, sample in zip(self._flat(cache), self._sample, strict=True):
            _fill(each, sample, [length for length in lengths if length])
        self._quantize(cache)
        return [_state(cache), *([self._prefill(rehearsed, cache)] if rehearsed else [])]

    def _flat(self, cache: Any) -> list[Any]:
        if isinstance(cache, self._caches.CacheList):
            cache = cache.caches
        if not isinstance(cache, list | tuple):
            return [cache]
        return [leaf for each in cache for leaf in self._flat(each)]


def _state(cache: list[Any]) -> list[mx.array]:
    return handles([each.state for each in cache])


def _fill(cache: Any, sample: Any, lengths: list[int]) -> None:
    """Fill a cache with arrays like those of the sample, without doing any of the model's work."""
    if not hasattr(cache, "update_and_fetch"):
        cache.cache = [blank(each) if isinstance(each, mx.array) else each for each in sample.cache]
        return
    for length in lengths if sample.keys is not None else ():
        like = sample.keys, sample.values
        cache.update_and_fetch(
            *(mx.zeros((*a.shape[:2], length, a.shape[3]), a.dtype) for a in like)
        )


def _stretch(cache: Any, left_out: int) -> None:
    """Change a cache so that a few tokens make it grow, and see a window, as a whole step would."""
    cache.step = 1
    if hasattr(cache, "max_size"):
        cache.max_size += left_out
