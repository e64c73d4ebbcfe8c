"""The records of a peak and of an estimate: plain data that holds no array."""

import enum
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from pyarray._base.display import Amount, Fact, Line, Note, Shown, Title
from pyarray._base.keyed import Record
from pyarray._base.paths import Path, StepKind, are_related, root, spelled
from pyarray._base.text import counted, format_bytes, format_shape

from .advice import WORTHWHILE, Advice, as_alternatives
from .sample import check_shares
from .storage import in_files
from .sums import HolderAtSite

ROWS, _CUTS = 6, 3
MOST_ROWS = 200
"""The most temporaries, holders or cuts that one record keeps."""
# A row below this share of the whole is not worth a line.
NEGLIGIBLE = 0.01
# A held row above this share of the peak is worth the line that made it.
_LARGE = 0.5


class Role(enum.StrEnum):
    """What a part of a peak is. `_ROLE_NAMES` has the words for each."""

    WEIGHTS = enum.auto()
    LOADING = enum.auto()
    OPTIMIZER = enum.auto()
    CACHE = enum.auto()
    ACTIVATIONS = enum.auto()
    TEMPORARY = enum.auto()
    DATA = enum.auto()


_ROLE_NAMES = {
    Role.WEIGHTS: "weights",
    Role.LOADING: "a load in progress",
    Role.OPTIMIZER: "optimizer state",
    Role.CACHE: "a cache that grows with the sequence",
    Role.ACTIVATIONS: "activations that wait for the backward pass",
    Role.TEMPORARY: "other temporaries",
    Role.DATA: "other arrays",
}
_PLAIN_ROLES = Role.TEMPORARY, Role.DATA
# A role below this share of the peak is left out of the line that sums them.
_SMALL_ROLE = 0.05


def graph_inputs(site: str | None) -> Path:
    """Return the holder of the inputs that only the evaluated graph held, made at this site."""
    return root(site or "", kind=StepKind.GRAPH)


def caveats(unknown: list[str], on_metal: bool) -> list[str]:
    notes = [f"Guessed, for lack of a rule: {', '.join(unknown)}."] if unknown else []
    if on_metal:
        notes.append("The GPU's rules follow MLX's host code for Metal, and no run on a Mac.")
    return notes


@dataclass(slots=True)
class Temporary(Record):
    """Buffers that an evaluation allocated for one kind of operation on one line."""

    operation: str
    shape: tuple[int, ...]
    dtype: str
    site: str | None
    module: str | None = field(init=False)
    _path: Path = field(repr=False, compare=False, metadata=in_files("steps"))
    """The path to the `nn.Module` that made the buffers, or an empty path."""
    arrays: int
    bytes: int
    role: Role | None = field(default=None, kw_only=True)
    """None in a file from before pyarray recorded roles."""

    def __post_init__(self) -> None:
        self.module = spelled(self._path) or None

    @property
    def _what(self) -> str:
        times = f"{self.arrays:,} x " if self.arrays > 1 else ""
        return f"{times}{self.operation} {self.dtype} {format_shape(self.shape)}"

    @property
    def _where(self) -> str:
        places = (("in", self.module), ("at", self.site))
        return " ".join(f"{word} {place}" for word, place in places if place)

    def _line(self, whole: int) -> Amount:
        return Amount(format_bytes(self.bytes), self.bytes / whole, self._what, self._where)


@dataclass(slots=True)
class Cut(Temporary):
    """Temporaries that were never made whole. `bytes` is what they would have taken."""

    axes: tuple[int, ...]
    pieces: int
    """How many pieces each temporary was cut into."""
    sliced: bool
    """Whether only a slice of the temporary was used, and the rest was never computed."""

    @property
    def _text(self) -> str:
        axes = f"{'axes' if self.axes[1:] else 'axis'} {' and '.join(map(str, self.axes))}"
        how = ["to the slice that is used"] * self.sliced
        how += [f"into {self.pieces:,} pieces"] * (self.pieces > 1)
        text = f"{self._what} {' and '.join(how)} along {axes}"
        return f"{text}, {self._where}" if self._where else text


@dataclass(slots=True)
class TooLarge(Record):
    """A buffer that the device would refuse."""

    operation: str
    shape: tuple[int, ...]
    dtype: str
    bytes: int
    limit_bytes: int

    @property
    def _text(self) -> str:
        return (
            f"MLX would raise an error: {self.operation} {self.dtype} {format_shape(self.shape)} "
            f"needs one buffer of {format_bytes(self.bytes)}, and this device allows "
            f"{format_bytes(self.limit_bytes)}."
        )


@dataclass(slots=True)
class HeldAtPeak(HolderAtSite):
    unused: bool
    """Whether neither the peak's evaluation nor a later one read any of these arrays."""
    role: Role | None = None
    """None in a file from before pyarray recorded roles."""

    @property
    def _is_graph_input(self) -> bool:
        return any(step.kind is StepKind.GRAPH for step in self._path)

    def _line(self, whole: int, *, is_named: bool, in_full: bool) -> Amount:
        notes = [counted(self.arrays, "array"), *["unused"] * self.unused]
        if self.site and self.site not in self.holder and not is_named:
            notes += [f"made at {self.site}"] * (in_full or self.bytes > _LARGE * whole)
        name = "held, as named above" if is_named else f"held by {self.holder}"
        return Amount(format_bytes(self.bytes), self.bytes / whole, name, f"({', '.join(notes)})")


def _with_one_graph(held: list[HeldAtPeak]) -> list[HeldAtPeak]:
    """Return the rows with the graph's inputs as one, which has the line of the largest."""
    inputs = [row for row in held if row._is_graph_input]
    if len(inputs) < 2:
        return held
    arrays, total = sum(row.arrays for row in inputs), sum(row.bytes for row in inputs)
    joined = HeldAtPeak(graph_inputs(None), arrays, total, inputs[0].site, unused=False)
    return [joined, *(row for row in held if row not in inputs)]


@dataclass(slots=True)
class PeakShares:
    """A peak by birth stack: pairs of a call's number and bytes."""

    held: list[tuple[int, ...]]
    temporaries: list[tuple[int, ...]]

    def __post_init__(self) -> None:
        check_shares(self.held + self.temporaries)


def largest_lines(rows: Sequence[tuple[int, Amount]], whole: int, most: int | None) -> list[Line]:
    """Return the lines largest first, each given with its bytes.

    With a `most`, the lines beyond it and any that are negligible are summed in one.
    """
    rows = sorted(rows, key=lambda row: -row[0])
    least = 0 if most is None else NEGLIGIBLE * whole
    lines: list[Line] = [line for amount, line in rows[:most] if amount >= least]
    rest = [amount for amount, _ in rows[len(lines) :]]
    if rest and sum(rest) >= least:
        name = f"in {counted(len(rest), 'smaller one' if lines else 'part')}"
        lines.append(Amount(format_bytes(sum(rest)), sum(rest) / (whole or 1), name))
    return lines


def temporary_lines(rows: Sequence[Temporary]) -> list[Line]:
    whole = sum(row.bytes for row in rows) or 1
    return largest_lines([(row.bytes, row._line(whole)) for row in rows], whole, ROWS)


@dataclass(slots=True, repr=False)
class Estimate(Record, Shown):
    """What evaluating would take, on top of the memory that is active now."""

    bytes: int
    """The most that active memory would rise, `resident_bytes` included."""
    least_bytes: int
    """The most that active memory would rise if MLX waited after each operation."""
    resident_bytes: int
    temporaries: list[Temporary]
    """The buffers that would be alive at the highest moment, largest first."""
    unknown: list[str]
    """Operations with no rule. Each is taken to allocate its outputs and nothing else."""
    rules: str
    """Whose rules were used: `cpu`, or `metal` if any operation is on a GPU."""
    work: float = 1.0
    """With `fit` or `chunk`, the plan's arithmetic as a multiple of the graph's own."""
    too_large: TooLarge | None = None
    """The largest buffer, if the device would refuse it."""

    def _lines(self) -> list[Line]:
        resident = (
            f", {format_bytes(self.resident_bytes)} of it resident" if self.resident_bytes else ""
        )
        notes = [f"That takes {self.work:.2f}x the arithmetic."] if self.work != 1 else []
        if self.too_large:
            notes.insert(0, self.too_large._text)
        if format_bytes(self.least_bytes) != format_bytes(self.bytes):
            notes.append(f"If MLX waited after each operation: {format_bytes(self.least_bytes)}.")
        return [
            Title(f"Active memory would rise by {format_bytes(self.bytes)}{resident}."),
            *temporary_lines(self.temporaries),
            *map(Note, notes + caveats(self.unknown, self.rules == "metal")),
        ]


@dataclass(slots=True)
class Fitted(Record):
    """What a budget with `fit` or `chunk` did."""

    evaluations: int
    """How many evaluations the budget planned."""
    plain_bytes: int
    """The modelled peak of the highest planned evaluation, had it run with no plan."""
    work: float
    """The arithmetic of the plans, as a multiple of their graphs' own."""
    cuts: list[Cut] = field(default_factory=list)
    """The temporaries that were cut, largest first. With none, every result had the same bits."""

    @property
    def _changes_nothing(self) -> bool:
        return round(self.work, 2) == 1 and not self.cuts

    def _lines(self, most: int | None) -> list[Line]:
        fitted = (
            f"{counted(self.evaluations, 'evaluation')} that would have reached "
            f"{format_bytes(self.plain_bytes)}, for {self.work:.2f}x the arithmetic"
        )
        cuts = [cut._text for cut in self.cuts[:most]]
        if rest := self.cuts[len(cuts) :]:
            cuts[-1] += f", and {counted(len(rest), 'smaller one')}"
        return [Fact("fitted", fitted), *(Fact("cut", text) for text in cuts)]


@dataclass(slots=True)
class Offloaded(Record):
    """What a budget with `offload` did."""

    weights_bytes: int
    """The most that its weights would have taken, had they all been in memory."""
    read_bytes: int
    spilled_bytes: int
    """The bytes of computed weights that were written to a temporary file."""

    def _line(self) -> Line:
        text = (
            f"{format_bytes(self.weights_bytes)} of weights: read {format_bytes(self.read_bytes)}"
        )
        spilled = f", and spilled {format_bytes(self.spilled_bytes)}" if self.spilled_bytes else ""
        return Fact("offload", text + spilled)


@dataclass(slots=True, repr=False)
class Peak(Record, Shown):
    """The most memory that was active, and what it was."""

    bytes: int
    site: str | None
    """The line that evaluated."""
    held: list[HeldAtPeak]
    temporaries: list[Temporary]
    explained: float
    """The share of `bytes` that `held` and `temporaries` account for."""
    advice: str = field(init=False)
    _advice: list[Advice] = field(compare=False, metadata=in_files("alternatives"))
    measured: bool
    """False if MLX's counter was already higher, so that `bytes` is the model's figure."""
    notes: list[str]
    fit_bytes: int | None = None
    """The lowest budget that `--fit` would meet on this run, or None if that saves little."""
    fitted: Fitted | None = None
    chunk_bytes: int | None = None
    """The lowest budget that `--chunk` would meet, or None if `--fit` does nearly as well."""
    offloaded: Offloaded | None = None
    offload_bytes: int | None = None
    """A budget that `--offload` would meet on this run, or None if that is not worth it."""

    def __post_init__(self) -> None:
        self.advice = as_alternatives(self._advice)

    @property
    def _sums(self) -> str:
        held = min(self.bytes, sum(row.bytes for row in self.held))
        modelled = min(self.bytes - held, sum(row.bytes for row in self.temporaries))
        rest = self.bytes - held - modelled
        unexplained = (
            f", {format_bytes(rest)} not explained" if rest > NEGLIGIBLE * self.bytes else ""
        )
        return (
            f"{format_bytes(held)} held, {format_bytes(modelled)} of modelled "
            f"temporaries{unexplained}"
        )

    @property
    def _by_role(self) -> list[Line]:
        """The line that says what the memory was, unless the rows below it say as much."""
        sizes = Counter[Role]()
        parts: list[HeldAtPeak | Temporary] = [*self.held, *self.temporaries]
        for part in parts:
            if part.role:
                sizes[part.role] += part.bytes
        if all(n < WORTHWHILE * self.bytes or r in _PLAIN_ROLES for r, n in sizes.items()):
            return []
        large = [(role, n) for role, n in sizes.most_common() if n >= _SMALL_ROLE * self.bytes]
        words = (f"{_ROLE_NAMES[role]} {format_bytes(min(n, self.bytes))}" for role, n in large)
        return [Fact("made of", ", ".join(words))]

    def _lines(
        self, most: int | None = ROWS, named: Sequence[Path] = (), in_full: bool = False
    ) -> list[Line]:
        """Return the lines to show.

        A holder that was `named` already is left out, if that is clear.
        """
        whole, held = self.bytes or 1, self.held if in_full else _with_one_graph(self.held)
        large = (row for row in held if row.bytes >= NEGLIGIBLE * whole)
        again = [row for row in large if any(are_related(row._path, path) for path in named)]
        rows = [(r.bytes, r._line(whole, is_named=again == [r], in_full=in_full)) for r in held]
        rows += [(row.bytes, row._line(whole)) for row in self.temporaries]
        # Plans that only read weights in turn are part of offloading.
        only_reads = self.offloaded and self.fitted and self.fitted._changes_nothing
        fitted = None if only_reads else self.fitted
        return [
            Title(f"Peak {format_bytes(self.bytes)}" + (f", at {self.site}" if self.site else "")),
            Note(f"  {self._sums}"),
            *largest_lines(rows, whole, most),
            *self._by_role,
            *(fitted._lines(None if in_full else _CUTS) if fitted else []),
            *([self.offloaded._line()] if self.offloaded else []),
            *([Fact("advice", self.advice)] if self.advice else []),
            *(Note(f"  {note}") for note in self.notes),
        ]
