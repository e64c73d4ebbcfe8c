"""Answering the question: the figures, the verdict, and the most that fits."""

import bisect
import dataclasses
import functools
import math
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx

from pyarray._base.text import counted, rounded_up
from pyarray._config import device
from pyarray._inspection import loads
from pyarray._model import loader
from pyarray._peaks.forecast import room_for_weights
from pyarray._peaks.lowest import with_spare
from pyarray._peaks.moment import too_large
from pyarray._records.peak import caveats

from . import macs, model_folder, most_that_fits, training
from .answer import Length, Need, Quantized, Sizing
from .building import Built, arrays_in, build
from .prompts import Prompts

# Past these, shapes overflow in MLX.
MOST_TOKENS, MOST_BATCH, MOST_IN_A_BATCH = 1 << 24, 4096, 1 << 26
_BITS = (2, 3, 4, 5, 6, 8)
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
    prefill_step: int | None
    trained_layers: int | None


def answer(question: Question, progress: Callable[[str], None]) -> Sizing:
    def sizer_at(bits: int | None) -> _Sizer:
        progress(f"building the model in {bits} bits" if bits else "building the model")
        return _Sizer(question, build(Path(folder), bits), progress)

    def peak_at(bits: int) -> float:
        return sizer_at(bits).cost(sizing.prompt_tokens, sizing.batch_size)

    with tempfile.TemporaryDirectory() as folder, ExitStack() as watching:
        loads.watch(answer, loader.load())
        watching.callback(loads.unwatch, answer)
        progress("reading the model's config and headers")
        model_folder.gather(question.model, Path(folder))
        sizer = sizer_at(question.bits)
        sizing = sizer.of_training() if question.lora else sizer.of_prompts()
        if sizing._nothing_fits:
            with suppress(Exception):  # The answer stands even if mlx-lm cannot quantize the model.
                sizing._quantized = _most_bits(functools.cache(peak_at), sizing.memory_bytes)
        if sizing._quantized and sizing._quantized.peak_bytes <= sizing.memory_bytes:
            sizing.bits_that_fit = sizing._quantized.bits
    return sizing


def _most_bits(peak_at: Callable[[int], float], memory: int) -> Quantized:
    """Return the most bits at which the model fits, or else the fewest that there are."""
    bits = _BITS[max(0, bisect.bisect_right(_BITS, float(memory), key=peak_at) - 1)]
    return Quantized(bits, peak_at(bits))


class _Sizer:
    def __init__(self, question: Question, built: Built, progress: Callable[[str], None]) -> None:
        self._question, self._built, self._progress = question, built, progress
        self._memory = question.memory or device.memory(mx.default_device())
        weights = arrays_in(built.model.parameters())
        self._weights_bytes = sum(array.nbytes for array in weights)
        self._loading = _loading(weights)

    def cost(self, tokens: int, batch_size: int) -> float:
        """The peak of one length alone, or infinity if a buffer would be too large."""
        if self._question.lora:
            need = self._training().need(tokens, batch_size, fit=False)
        else:
            need = self._prompts(batch_size).need(tokens)
        return self._with_loading(need).cost

    def _prompts(self, batch_size: int) -> Prompts:
        question = self._question
        return Prompts(self._built.model, batch_size, question.kv_bits, question.prefill_step)

    def _training(self) -> training.Training:
        return training.Training(self._built.model, self._question.trained_layers)

    def of_prompts(self) -> Sizing:
        question, context = self._question, self._built.context
        batch_size = question.batch_size or 1
        prompts = self._prompts(batch_size)

        def need(tokens: int) -> Need:
            self._progress(f"sizing {counted(tokens, 'token')}")
            return self._with_loading(prompts.need(tokens))

        most = max(question.tokens or 1, min(context or _FAR, MOST_TOKENS))
        most = min(most, MOST_IN_A_BATCH // batch_size)
        needs = {tokens: need(tokens) for tokens in self._lengths(_PROMPTS, most)}
        start = prompts.quantized_from
        note = f"mlx-lm quantizes its cache only from {start:,} tokens on."
        sizing = self._sizing(needs, batch_size, [note] if question.kv_bits else [])
        if not sizing.fits and not sizing.too_large:
            self._add_offloading(sizing, prompts)
        # The search is coarse, and must not contradict a length that was sized.
        top = min((n - 1 for n, each in needs.items() if each.cost > self._memory), default=most)
        longest = max((tokens for tokens in needs if tokens <= top), default=0)
        if self._can_load and longest < top:
            step = prompts.step
            found = most_that_fits.longest(
                lambda n: need(n).cost, top, self._memory, step, longest or top
            )
            longest = max(longest, found)
        sizing.longest_tokens = longest
        if longest == most:
            sizing._longest_limit = ", the model's own limit" if most == context else " or more"
        return sizing

    def _add_offloading(self, sizing: Sizing, prompts: Prompts) -> None:
        """Say what `--offload` would take, if a token needs only a small part of the weights."""
        model, weights = loader.load(), arrays_in(self._built.model.parameters())
        outline = model.outline(weights)
        converting = model.forecast(outline, weights)["converting"] if outline else 0
        model.note_loaded(weights)
        _, token = steps = prompts.offloaded(sizing.prompt_tokens)
        if not token["has_experts"] or 2 * token["dense"] > self._weights_bytes:
            return
        beside = prompts.need(sizing.prompt_tokens).peak_bytes - self._weights_bytes
        room = max(room_for_weights(step, self._weights_bytes) for step in steps)
        sizing.offload_bytes = with_spare(max(converting, beside + room))
        sizing.offload_token_bytes = token["rows"] + token["tables"]

    def of_training(self) -> Sizing:
        trainer = self._training()
        batch_size = self._question.batch_size or training.defaults()["batch_size"]

        def need(tokens: int, texts: int, *, fit: bool) -> Need:
            self._progress(f"sizing a batch of {texts:,} with {counted(tokens, 'token')} each")
            return self._with_loading(trainer.need(tokens, texts, fit=fit))

        def largest_batch(cost: most_that_fits.Cost) -> int:
            most = min(MOST_BATCH, MOST_IN_A_BATCH // first) if self._can_load else 0
            return most_that_fits.largest(cost, most, self._memory, batch_size)

        first, *_ = lengths = self._lengths(_TEXTS, self._built.context or MOST_TOKENS)
        needs = {tokens: need(tokens, batch_size, fit=True) for tokens in lengths}
        layers = counted(trainer.layers, "layer")
        note = f"That is with adapters in {layers}, and otherwise mlx-lm's defaults, such as Adam."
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
            _loading_bytes=self._loading.peak_bytes,
            _is_on_metal=on_gpu and mx.metal.is_available(),
            _name=self._question.model,
            _memory_source="" if self._question.memory else f"  {source}",
        )

    def _length(self, tokens: int, need: Need) -> Length:
        temporaries = need.peak_bytes - self._weights_bytes - need.cache_bytes
        fits = need.cost <= self._memory
        mac = macs.smallest_for(need.peak_bytes, need.too_large)
        return Length(
            tokens, need.cache_bytes, temporaries, need.peak_bytes, need.fit_bytes, fits, mac
        )


def _loading(weights: list[mx.array]) -> Need:
    """Return the memory that loading needs. Weights that mlx-lm rearranges are there twice."""
    model = loader.load()
    if not (graph := model.read(weights)):
        return Need(0, 0, [])
    top = model.explain(graph, headroom=1 << 62, lag="longest")
    return Need(top["rise"], 0, [], too_large(top["largest"]))
