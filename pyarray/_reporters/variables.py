"""A snapshot's arrays, under the variables that hold them."""

import re
from dataclasses import dataclass, field

from pyarray._base.text import format_shape, printable
from pyarray._base.views import Shown
from pyarray._inspection import wording
from pyarray._inspection.sample import Holder, Memory
from pyarray._inspection.snapshot import HeldArray, Snapshot

ROWS = 40
_STEP = re.compile(r"[.\[{ ]|$")


@dataclass
class Variable:
    name: str
    bytes: int = 0
    """A shared buffer counts under its first holder alone."""
    arrays: list[HeldArray] = field(default_factory=list)


def variables(snapshot: Snapshot) -> list[Variable]:
    found: dict[str, Variable] = {}
    for group in snapshot.groups:
        found.setdefault(group.path[0], Variable(group.path[0])).bytes += group.buffer_bytes
    for array in snapshot.arrays:
        starts = [array.holder[: step.start()] for step in _STEP.finditer(array.holder[:200])]
        name = next((s for s in reversed(starts) if s in found), f"{starts[0]} *")
        found.setdefault(name, Variable(name)).arrays.append(array)
    return sorted((v for v in found.values() if v.arrays), key=lambda v: -v.bytes)


def traits(array: HeldArray) -> str:
    """What else a reader should know about the array."""
    oversized = array.buffer_bytes > 2 * array.nbytes + 1024
    found = {
        f"named {array.name}": array.name
        and array.name != array.holder.replace("]", "").replace("[", "."),
        "pending": array.pending,
        f"uses {wording.size(array.nbytes)} of its buffer": oversized,
        "shared": array.shared,
        "pinned": array.pins or array.pinned_by,
        "garbage": array.garbage,
    }
    return ", ".join(text for text, applies in found.items() if applies)


def kind(array: HeldArray) -> str:
    return f"{array.dtype} {format_shape(array.shape)}"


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
                lines += wording.holders(
                    [Holder(variable.name, len(variable.arrays), variable.bytes)]
                )
            if len(variable.arrays) == 1 or self.opened:
                lines += map(_line, variable.arrays[:ROWS])
                lines += [f"  {text}" for text in left_out(len(variable.arrays), "array")]
        lines += [f"  {text}" for text in left_out(len(self.variables), "variable")]
        return "\n".join([*lines, wording.totals(self.totals)])


def _line(array: HeldArray) -> str:
    text = f"  {wording.size(array.buffer_bytes):>11}  {kind(array):>14}  {array.holder}"
    return printable(f"{text}  ({notes})" if (notes := traits(array)) else text)


def left_out(count: int, noun: str) -> list[str]:
    if count <= ROWS:
        return []
    return [f"and {wording.counted(count - ROWS, f'more {noun}')}"]
