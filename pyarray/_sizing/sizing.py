"""Answering the question: the figures, the verdict, and the most that fits."""

import dataclasses
import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx

from pyarray._base.text import counted, rounded_up
from pyarray._config import device
from pyarray._native.model import loader
from pyarray._peaks.moment import too_large
from pyarray._peaks.records import caveats

from . import search, sources, training
from .building import Built, arrays_in, build
from .prompts import Prompts
from .records import Length, Need, Sizing

# Past these, shapes overflow in MLX.
MOST_TOKENS, MOST_BATCH, MOST_IN_A_BATCH = 1 << 24, 4096, 1 << 26
_PROMPTS, _TEXTS = (512, 2048, 8192, 32768, 131072), (512, 1024, 2048)
# How far the search goes for a model that states no limit.
_FAR = 1 << 20


@dataclass
class Question:
    model: str
    tokens: int | None
    memory: int | None
    bits: int | None
    kv_bits: int | None
    batch_size: int | None
    lora: bool


def answer(question: Question, progress: Callable[[str], None]) -> Sizing:
    with tempfile.TemporaryDirectory() as folder:
        progress("reading the model's config and headers")
        sources.gather(question.model, Path(folder))
        progress("building the model")
        built = build(Path(folder), question.bits)
    sizer = _Sizer(question, built, progress)
    return sizer.of_training() if question.lora else sizer.of_prompts()


class _Sizer:
    def __init__(self, question: Question, built: Built, progress: Callable[[str], None]) -> None:
        self._question, self._built, self._progress = question, built, progress
        self._memory = question.memory or device.memory(mx.default_device())
        weights = arrays_in(built.model.parameters())
        self._weights_bytes = sum(array.nbytes for array in weights)
        self._loading = _loading(weights)

    def of_prompts(self) -> Sizing:
        question, context = self._question, self._built.context
        batch_size = question.batch_size or 1
        prompts = Prompts(self._built.model, batch_size, question.kv_bits)

        def need(tokens: int) -> Need:
            self._progress(f"sizing {counted(tokens, 'token')}")
            return self._with_loading(prompts.need(tokens))

        most = max(question.tokens or 1, min(context or _FAR, MOST_TOKENS))
        most = min(most, MOST_IN_A_BATCH // batch_size)
        needs = {tokens: need(tokens) for tokens in self._lengths(_PROMPTS, most)}
        start = prompts.quantized_from
        note = f"mlx-lm quantizes its cache only from {start:,} tokens on."
        sizing = self._sizing(needs, batch_size, [note] if question.kv_bits else [])
        # The search is coarse, and must not contradict a length that was sized.
        top = min((n - 1 for n, each in needs.items() if each.cost > self._memory), default=most)
        longest = max((tokens for tokens in needs if tokens <= top), default=0)
        if self._can_load and longest < top:
            step = prompts.step
            found = search.longest(lambda n: need(n).cost, top, self._memory, step, longest or top)
            longest = max(longest, found)
        sizing.longest_tokens = longest
        if longest == most:
            sizing._longest_limit = ", the model's own limit" if most == context else " or more"
        return sizing

    def of_training(self) -> Sizing:
        trainer = training.Training(self._built.model)
        batch_size = self._question.batch_size or training.defaults()["batch_size"]

        def need(tokens: int, texts: int, *, fit: bool) -> Need:
            self._progress(f"sizing a batch of {texts:,} with {counted(tokens, 'token')} each")
            return self._with_loading(trainer.need(tokens, texts, fit=fit))

        def largest_batch(cost: search.Cost) -> int:
            most = min(MOST_BATCH, MOST_IN_A_BATCH // first) if self._can_load else 0
            return search.largest(cost, most, self._memory, batch_size)

        first, *_ = lengths = self._lengths(_TEXTS, self._built.context or MOST_TOKENS)
        needs = {tokens: need(tokens, batch_size, fit=True) for tokens in lengths}
        note = f"That is with mlx-lm's defaults: Adam, and adapters in {trainer.layers} layers."
        sizing = self._sizing(needs, batch_size, [note])
        if sizing.extrapolated:
            sizing.notes.append("For training that is rough: it can be twice as much.")
        sizing.largest_batch = largest_batch(lambda n: need(first, n, fit=False).cost)
        if not needs[first].extrapolated:
            fitted = largest_batch(lambda n: need(first, n, fit=True).fit_bytes or math.inf)
            sizing.largest_batch_with_fit = fitted
        return sizing

    @property
    def _can_load(self) -> bool:
        return self._loading.cost <= self._memory

    def _lengths(self, usual: tuple[int, ...], most: int) -> list[int]:
        asked = self._question.tokens
        return [asked] if asked else sorted({min(tokens, most) for tokens in usual})

    def _with_loading(self, need: Need) -> Need:
        least = max(self._loading.peak_bytes, self._weights_bytes + need.cache_bytes)
        peak = max(need.peak_bytes, least)
        return dataclasses.replace(
            need,
            peak_bytes=peak,
            fit_bytes=need.fit_bytes and min(peak, max(need.fit_bytes, rounded_up(least))),
            too_large=self._loading.too_large or need.too_large,
        )

    def _sizing(self, needs: dict[int, Need], batch_size: int, notes: list[str]) -> Sizing:
        lengths = [self._length(tokens, need) for tokens, need in needs.items()]
        chosen, context = mx.default_device(), self._built.context
        on_gpu = chosen.type == mx.gpu
        unknown = sorted({name for need in needs.values() for name in need.unknown})
        refused = next((need.too_large for need in needs.values() if need.too_large), None)
        if refused:
            notes = [refused._text, *notes]
        if context and max(needs) > context:
            notes.append(f"The model was made for at most {counted(context, 'token')}.")
        if extrapolated := any(need.extrapolated for need in needs.values()):
            notes.append(
                "Its graph grows with its tokens, so this is extrapolated from short ones."
            )
        other = "" if mx.metal.is_available() else " A Mac's differ: run this there for its own."
        notes.append(f"These figures are for this machine's device: {device.named(chosen)}.{other}")
        source = "what this machine lets its GPU have" if on_gpu else "this machine's RAM"
        return Sizing(
            **vars(lengths[0]),
            weights_bytes=self._weights_bytes,
            memory_bytes=self._memory,
            batch_size=batch_size,
            lengths=lengths,
            device=device.named(chosen),
            rules="metal" if on_gpu else "cpu",
            unknown=unknown,
            too_large=refused,
            extrapolated=extrapolated,
            notes=[*self._built.notes, *notes, *caveats(unknown, on_gpu)],
            _name=self._question.model,
            _memory_source="" if self._question.memory else f"  {source}",
        )

    def _length(self, tokens: int, need: Need) -> Length:
        temporaries = need.peak_bytes - self._weights_bytes - need.cache_bytes
        fits = need.cost <= self._memory
        return Length(tokens, need.cache_bytes, temporaries, need.peak_bytes, need.fit_bytes, fits)


def _loading(weights: list[mx.array]) -> Need:
    """Weights that mlx-lm has to rearrange are there twice for a moment."""
    model = loader.load()
    if not (graph := model.read(weights)):
        return Need(0, 0, [])
    top = model.explain(graph, headroom=1 << 62, lag="longest")
    return Need(top["rise"], 0, [], too_large(top["largest"]))
