"""A snapshot's arrays, under the variables that hold them."""

import re
from dataclasses import dataclass, field

from pyarray._base.text import printable
from pyarray._base.views import Shown
from pyarray._base.wrapping import fitted
from pyarray._inspection import wording
from pyarray._inspection.sample import Memory
from pyarray._inspection.snapshot import HeldArray, Snapshot

from .table import ROWS, amount, kind, left_out, pending_bytes, traits

_STEP = re.compile(r"[.\[{ ]|$")


@dataclass
class Variable:
    name: str
    bytes: int = 0
    """A shared buffer counts under its first holder alone."""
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
        return f"{wording.size(self.pending_bytes)} more is pending" if self.bytes else "pending"


def variables(snapshot: Snapshot) -> list[Variable]:
    found: dict[str, Variable] = {}
    for group in snapshot.groups:
        found.setdefault(group.path[0], Variable(group.path[0])).bytes += group.buffer_bytes
    for array in snapshot.arrays:
        starts = [array.holder[: step.start()] for step in _STEP.finditer(array.holder[:200])]
        name = next((s for s in reversed(starts) if s in found), f"{starts[0]} *")
        found.setdefault(name, Variable(name)).arrays.append(array)
    return sorted((v for v in found.values() if v.arrays), key=_weight, reverse=True)


def _weight(variable: Variable) -> int:
    """A lone view is shown with its whole buffer, whichever holder that counts under."""
    return max(variable.bytes, variable.arrays[0].buffer_bytes) + variable.pending_bytes


@dataclass(repr=False)
class Listing(Shown):
    """What `%arrays` shows: a row for each variable, and in `opened` ones for each array."""

    totals: Memory
    variables: list[Variable]
    opened: bool = False

    def __repr__(self) -> str:
        lines = []
        for variable in self.variables[:ROWS]:
            if len(variable.arrays) > 1:
                count = wording.counted(len(variable.arrays), "array")
                lines.append(_line(variable.amount, count, variable.name, variable.note))
            if len(variable.arrays) == 1 or self.opened:
                lines += map(_array_line, variable.arrays[:ROWS])
                lines += [f"  {text}" for text in left_out(len(variable.arrays), "array")]
        lines += [f"  {text}" for text in left_out(len(self.variables), "variable")]
        return fitted(*lines, wording.totals(self.totals))


def _array_line(array: HeldArray) -> str:
    shown = amount(array.buffer_bytes, pending_bytes(array))
    return _line(shown, kind(array), array.holder, traits(array))


def _line(shown: str, what: str, name: str, notes: str) -> str:
    return printable(f"{shown:>11}  {what:>18}  {name}" + (f" ({notes})" if notes else ""))
