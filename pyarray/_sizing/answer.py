"""The answer of `pyarray estimate`, as data and as text."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from pyarray._base.display import Line, Note, Shown, Title
from pyarray._base.text import counted, format_bytes
from pyarray._records.peak import TooLarge

from . import macs


@dataclass
class Need:
    """The memory that one length and one size of batch need, the weights included."""

    peak_bytes: int
    cache_bytes: int
    unknown: list[str]
    too_large: TooLarge | None = None
    extrapolated: bool = False
    fit_bytes: int | None = None

    @property
    def cost(self) -> float:
        return math.inf if self.too_large else self.peak_bytes


@dataclass
class Length:
    prompt_tokens: int
    cache_bytes: int
    temporary_bytes: int
    peak_bytes: int
    fit_bytes: int | None
    fits: bool
    smallest_mac_gb: int | None


class Quantized(NamedTuple):
    """The peak that the same work would have with the weights in this many bits."""

    bits: int
    peak_bytes: float


@dataclass(repr=False, kw_only=True)
class Sizing(Length, Shown):
    """The whole answer. The figures that a `Length` also has are those of the first length."""

    weights_bytes: int
    memory_bytes: int
    batch_size: int
    lengths: list[Length]
    longest_tokens: int | None = None
    largest_batch: int | None = None
    largest_batch_with_fit: int | None = None
    bits_that_fit: int | None = None
    offload_bytes: int | None = None
    offload_token_bytes: int | None = None
    device: str
    rules: str
    unknown: list[str]
    too_large: TooLarge | None
    extrapolated: bool
    notes: list[str]
    _name: str
    _memory_source: str
    _loading_bytes: int
    _is_on_metal: bool
    _longest_limit: str = ""
    _quantized: Quantized | None = None

    @property
    def _nothing_fits(self) -> bool:
        return not (self.longest_tokens or self.largest_batch or self.largest_batch_with_fit)

    def _lines(self) -> list[Line]:
        is_training = self.largest_batch is not None
        what = "training with LoRA" if is_training else "generating"
        batch = f", {self.batch_size:,} texts at a time" * (self.batch_size > 1)
        figures = self._figures(is_training) if len(self.lengths) == 1 else self._table(is_training)
        lines = [
            _figure("Weights", self.weights_bytes),
            *figures,
            f"{_figure('Memory', self.memory_bytes)}{self._memory_source}",
            "",
            *(self._training_verdict() if is_training else self._prompt_verdict()),
            *(self._why_nothing_fits() if self._nothing_fits else []),
            *self._offload_advice(),
            self._smallest_mac(),
            *self.notes,
        ]
        return [Title(f"{self._name}, {what}{batch}"), *map(Note, lines)]

    def _figures(self, is_training: bool) -> list[str]:
        figures = {
            "KV cache": None if is_training else self.cache_bytes,
            "Temporaries": self.temporary_bytes,
            "Peak": self.peak_bytes,
            "With --fit": self.fit_bytes,
        }
        return [_figure(label, amount) for label, amount in figures.items() if amount is not None]

    def _table(self, is_training: bool) -> list[str]:
        rows = [["Tokens", "With --fit" if is_training else "KV cache", "Temporaries", "Peak", ""]]
        for each in self.lengths:
            first = each.fit_bytes if is_training else each.cache_bytes
            sizes = ["-" if n is None else format_bytes(n) for n in (first, each.temporary_bytes)]
            verdict = "fits" if each.fits else "does not fit"
            rows.append([f"{each.prompt_tokens:,}", *sizes, format_bytes(each.peak_bytes), verdict])
        lines = [f"{a:>9}{b:>13}{c:>13}{d:>13}  {e}".rstrip() for a, b, c, d, e in rows]
        return ["", *lines, ""]

    def _prompt_verdict(self) -> list[str]:
        longest = counted(self.longest_tokens or 0, "token")
        line = f"The longest prompt that fits: {longest}{self._longest_limit}."
        lines = [] if self._nothing_fits else [line]
        if len(self.lengths) == 1:
            verbs = ("does not fit", "fits") if self.prompt_tokens == 1 else ("do not fit", "fit")
            lines.insert(0, f"{counted(self.prompt_tokens, 'token')} {verbs[self.fits]}.")
        return lines

    def _training_verdict(self) -> list[str]:
        tokens = counted(self.prompt_tokens, "token")
        verdict = "fits" if self.fits else "does not fit"
        fitted = self.largest_batch_with_fit
        with_fit = "" if fitted is None else f", or {fitted:,} with --fit"
        lines = [f"A batch of {self.batch_size:,} with {tokens} each {verdict}."]
        if not self._nothing_fits:
            lines += [
                f"The largest batch that fits at that length: {self.largest_batch:,}{with_fit}."
            ]
        if not self.fits and self.fit_bytes and self.fit_bytes <= self.memory_bytes:
            budget = format_bytes(self.fit_bytes)
            command = f'pyarray run --fit --budget "{budget}" mlx_lm.lora ...'
            lines[1:1] = ["It would fit, with the same results, as:", f"  {command}"]
        return lines

    def _why_nothing_fits(self) -> list[str]:
        least = "a prompt of one token" if self.largest_batch is None else "one text of that length"
        if self.weights_bytes > self.memory_bytes:
            why = "the weights alone are larger than the memory"
        elif self._loading_bytes > self.memory_bytes:
            why = f"rearranging the weights as they load takes {format_bytes(self._loading_bytes)}"
        elif self.too_large:
            why = "it needs a larger buffer than the device allows"
        else:
            left = format_bytes(self.memory_bytes - self.weights_bytes)
            why = f"the weights leave {left}, which is too little for {least}"
        return [f"Nothing fits: {why}.", *self._bits_advice()]

    def _bits_advice(self) -> list[str]:
        if not self._quantized or self._quantized.peak_bytes == math.inf:
            return []
        bits, peak = self._quantized.bits, format_bytes(int(self._quantized.peak_bytes))
        peak += f" for {counted(self.prompt_tokens, 'token')}"
        if not self.bits_that_fit:
            return [f"Quantizing is not enough: even with --bits {bits} the peak is {peak}."]
        return [
            f"It would fit with --bits {bits}, at a peak of {peak}. Use a model made by:",
            f"  mlx_lm.convert -q --q-bits {bits} ...",
        ]

    def _offload_advice(self) -> list[str]:
        if not self.offload_bytes:
            return []
        budget, tokens = format_bytes(self.offload_bytes), counted(self.prompt_tokens, "token")
        if self.offload_bytes > self.memory_bytes:
            return [
                f"Leaving its experts on disk is not enough: {tokens} would still take {budget}."
            ]
        read = format_bytes(self.offload_token_bytes or 0)
        return [
            f"With its experts on disk, {tokens} would fit. Each new token would read {read}:",
            f'  pyarray run --offload --budget "{budget}" mlx_lm.generate ...',
        ]

    def _smallest_mac(self) -> str:
        tokens, mac = counted(self.prompt_tokens, "token"), self.smallest_mac_gb
        share = format_bytes(macs.gpu_share(mac or macs.SIZES_GB[-1]))
        if mac:
            line = (
                f"The smallest Mac for {tokens} has {mac} GB. Its GPU may use {share} by default."
            )
        else:
            line = f"No Mac holds {tokens}. The GPU of the largest may use {share} by default."
        if self._is_on_metal or mac == macs.SIZES_GB[0]:
            return line
        why = "the CPU's attention overstates the peak" if self.rules == "cpu" else "this is no Mac"
        return f"{line} {'A smaller one' if mac else 'One'} may do, since {why}."


def _figure(label: str, amount: int) -> str:
    return f"{label:<12}{format_bytes(amount):>12}"
