"""What is said of a peak: plain data that holds no array."""

from collections.abc import Sequence
from dataclasses import dataclass

from pyarray._base.text import format_shape, printable
from pyarray._base.views import Shown
from pyarray._base.wrapping import fitted
from pyarray._inspection.census import Record
from pyarray._inspection.sample import Holder, check_shares
from pyarray._inspection.wording import counted, size

ROWS = 5


def caveats(unknown: list[str], on_metal: bool) -> list[str]:
    notes = [f"Guessed, for lack of a rule: {', '.join(unknown)}."] if unknown else []
    if on_metal:
        notes.append("The GPU's rules are read from MLX's source for Metal, and not measured.")
    return notes


@dataclass(slots=True)
class Temporary(Record):
    """Buffers that an evaluation allocated for one kind of operation on one line."""

    operation: str
    shape: tuple[int, ...]
    dtype: str
    site: str | None
    module: str | None
    arrays: int
    bytes: int

    @property
    def _what(self) -> str:
        times = f"{self.arrays:,} x " if self.arrays > 1 else ""
        return f"{times}{self.operation} {self.dtype} {format_shape(self.shape)}"

    @property
    def _where(self) -> str:
        places = (("in", self.module), ("at", self.site))
        return " ".join(f"{word} {place}" for word, place in places if place)


@dataclass(slots=True)
class HeldAtPeak(Holder):
    unused: bool
    """Whether neither that evaluation nor a later one read any of it."""

    @property
    def _note(self) -> str:
        return counted(self.arrays, "array") + (", unused" if self.unused else "")


@dataclass(slots=True)
class PeakShares:
    """A peak by birth stack: pairs of a call's number and bytes."""

    held: list[tuple[int, ...]]
    temporaries: list[tuple[int, ...]]

    def __post_init__(self) -> None:
        check_shares(self.held + self.temporaries)


def _line(amount: int, text: str) -> str:
    return f"  {size(amount):>11}  {printable(text)}"


def _rest(rows: Sequence[Temporary | HeldAtPeak]) -> list[str]:
    rest = rows[ROWS:]
    if not rest:
        return []
    return [_line(sum(row.bytes for row in rest), f"in {counted(len(rest), 'smaller one')}")]


def temporary_lines(temporaries: Sequence[Temporary]) -> list[str]:
    lines = []
    for row in temporaries[:ROWS]:
        lines.append(_line(row.bytes, row._what))
        if row._where:
            lines.append(f"{'':15}{printable(row._where)}")
    return lines + _rest(temporaries)


@dataclass(slots=True, repr=False)
class Estimate(Record, Shown):
    """What evaluating would take, on top of the memory that is active now."""

    bytes: int
    """The most that active memory would rise, `resident_bytes` included."""
    least_bytes: int
    """The same if MLX waited after each operation."""
    resident_bytes: int
    temporaries: list[Temporary]
    """What would be alive at that moment, largest first."""
    unknown: list[str]
    """Operations with no rule. Each is taken to allocate its outputs and nothing else."""
    rules: str
    """`cpu`, or `metal` if any operation is on a GPU."""
    work: float = 1.0
    """With `fit`, the plan's arithmetic over the graph's own."""

    @property
    def _headline(self) -> str:
        resident = f", {size(self.resident_bytes)} of it resident" if self.resident_bytes else ""
        return f"Active memory would rise by {size(self.bytes)}{resident}."

    @property
    def _notes(self) -> list[str]:
        notes = [f"That takes {self.work:.2f}x the arithmetic."] if self.work > 1 else []
        if size(self.least_bytes) != size(self.bytes):
            notes.append(f"If MLX waited after each operation: {size(self.least_bytes)}.")
        return notes + caveats(self.unknown, self.rules == "metal")

    def __repr__(self) -> str:
        return fitted(self._headline, *temporary_lines(self.temporaries), *self._notes)


@dataclass(slots=True)
class Fitted(Record):
    """What a budget with `fit` did."""

    evaluations: int
    """How many it planned."""
    plain_bytes: int
    """The modelled peak of the highest of them, had it been left alone."""
    work: float
    """Their arithmetic over their graphs' own."""

    @property
    def _text(self) -> str:
        return (
            f"{counted(self.evaluations, 'evaluation')} that would have reached "
            f"{size(self.plain_bytes)}, for {self.work:.2f}x the arithmetic"
        )


@dataclass(slots=True, repr=False)
class Peak(Record, Shown):
    """The most memory that was active, and what it was."""

    bytes: int
    site: str | None
    """The line that evaluated."""
    held: list[HeldAtPeak]
    temporaries: list[Temporary]
    explained: float
    """The share of `bytes` that those two account for."""
    advice: str
    measured: bool
    """False if MLX's counter was already higher, so that `bytes` is the model's figure."""
    notes: list[str]
    fit_bytes: int | None = None
    """The lowest budget that `--fit` would meet on this run, or None if that saves little."""
    fitted: Fitted | None = None

    @property
    def _facts(self) -> list[tuple[str, str]]:
        return [*([("fitted", self.fitted._text)] if self.fitted else []), ("advice", self.advice)]

    @property
    def _headline(self) -> str:
        return f"Peak {size(self.bytes)}" + (f", at {self.site}" if self.site else "")

    @property
    def _sums(self) -> str:
        held = sum(row.bytes for row in self.held)
        modelled = sum(row.bytes for row in self.temporaries)
        rest = size(max(0, self.bytes - held - modelled))
        return f"{size(held)} held, {size(modelled)} of modelled temporaries, {rest} not explained"

    def __repr__(self) -> str:
        lines = [printable(self._headline), f"  {self._sums}"]
        if self.held:
            rows = [_line(row.bytes, f"{row.holder} ({row._note})") for row in self.held[:ROWS]]
            lines += ["  held", *rows, *_rest(self.held)]
        if self.temporaries:
            lines += ["  temporaries", *temporary_lines(self.temporaries)]
        facts = [f"{label}  {text}" for label, text in self._facts]
        lines += [f"  {printable(text)}" for text in [*facts, *self.notes]]
        return fitted(*lines)
