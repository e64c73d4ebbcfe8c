"""A snapshot's arrays, under the variables that hold them."""

from dataclasses import dataclass, field

from pyarray._base.display import Amount, Folded, Line, Note, Shown
from pyarray._base.paths import Path, general, spelled
from pyarray._base.text import counted, format_bytes
from pyarray._diagnosis.snapshot import Snapshot
from pyarray._records.array import HeldArray
from pyarray._records.sample import Figures, Memory

from .table import ROWS, amount, kind, left_out, pending_bytes, traits

_KIND_WIDTH = 18


@dataclass
class Variable:
    name: str
    bytes: int = 0
    """The size of the variable's buffers. A shared buffer counts under its first holder alone."""
    arrays: list[HeldArray] = field(default_factory=list)

    @property
    def pending_bytes(self) -> int:
        return sum(map(pending_bytes, self.arrays))

    @property
    def amount(self) -> str:
        return amount(self.bytes, self.pending_bytes)

    @property
    def note(self) -> str:
        if not self.pending_bytes:
            return ""
        return f"{format_bytes(self.pending_bytes)} more is pending" if self.bytes else "pending"


def variables(snapshot: Snapshot) -> list[Variable]:
    found: dict[Path, Variable] = {}

    def variable(path: Path) -> Variable:
        start = general(path[:1])
        return found.get(start) or found.setdefault(start, Variable(spelled(start)))

    for row in snapshot.groups:
        variable(row.path).bytes += row.buffer_bytes
    for array in snapshot.arrays:
        variable(array._path).arrays.append(array)
    return sorted((v for v in found.values() if v.arrays), key=_weight, reverse=True)


def _weight(variable: Variable) -> int:
    """Return the size to sort by.

    A lone view has its whole buffer, even if that counts elsewhere.
    """
    return max(variable.bytes, variable.arrays[0].buffer_bytes) + variable.pending_bytes


@dataclass(repr=False)
class Listing(Shown):
    """What `%arrays` shows: a row for each variable, and in `opened` ones for each array."""

    totals: Memory
    variables: list[Variable]
    opened: bool = False

    def _lines(self) -> list[Line]:
        most = max((variable.bytes for variable in self.variables), default=0) or 1
        lines: list[Line] = []
        for variable in self.variables[:ROWS]:
            arrays: list[Line] = [_line(array, most) for array in variable.arrays[:ROWS]]
            arrays += (Note(f"  {text}") for text in left_out(len(variable.arrays), "array"))
            note, count = _bracketed(variable.note), counted(len(variable.arrays), "array")
            whole = Amount(
                variable.amount, variable.bytes / most, variable.name, note, _column(count)
            )
            lines += [Folded(whole, arrays, self.opened)] if len(arrays) > 1 else arrays
        lines += (Note(f"  {text}") for text in left_out(len(self.variables), "variable"))
        return [*lines, Figures(self.totals)]


def _line(array: HeldArray, most: int) -> Amount:
    shown, share = amount(array.buffer_bytes, pending_bytes(array)), array.buffer_bytes / most
    return Amount(shown, share, array.holder, _bracketed(traits(array)), _column(kind(array)))


def _column(what: str) -> str:
    return what.rjust(_KIND_WIDTH)


def _bracketed(note: str) -> str:
    return note and f"({note})"
