"""Arrays as an aligned table."""

from collections.abc import Iterable, Sequence

from pyarray._base.paths import dotted
from pyarray._base.text import ONLY_SCALARS, counted, format_bytes, format_shape, printable
from pyarray._base.wrapping import shortened, terminal_width, wrapped
from pyarray._records.array import ArrayRecord, HeldArray, is_oversized

ROWS = 40
_WIDEST = 100
_WIDEST_SHAPE = 20


def amount(now: int, pending: int = 0) -> str:
    """Return the size now, or for a pending array in brackets the size that it would have."""
    return f"({format_bytes(pending)})" if pending and not now else format_bytes(now)


def pending_bytes(array: ArrayRecord) -> int:
    return array.nbytes if array.pending else 0


def kind(array: ArrayRecord) -> str:
    return f"{array.dtype} {format_shape(array.shape)}"


def traits(array: HeldArray, *, named: bool = True) -> str:
    """Return what else a reader should know about the array. With `named`, that has its name."""
    is_its_path = array.name == dotted(array._path)
    wastes = array.buffer_bytes - array.nbytes > ONLY_SCALARS
    found = {
        f"named {array.name}": named and array.name and not is_its_path,
        "pending": array.pending,
        f"uses {format_bytes(array.nbytes)} of its buffer": wastes
        and is_oversized(array.buffer_bytes, array.nbytes),
        "shared": array.shared,
        "pinned": array.pins or array.pinned_by,
        "garbage": array.garbage,
    }
    return ", ".join(text for text, applies in found.items() if applies)


def left_out(count: int, noun: str) -> list[str]:
    if count <= ROWS:
        return []
    return [f"and {counted(count - ROWS, f'more {noun}')}"]


def cells(arrays: Sequence[HeldArray], *, holders: bool) -> list[tuple[str, ...]]:
    """Return the table's rows. An unnamed array goes by its holder, and with `holders` all do."""
    rows: list[tuple[str, ...]] = [("size", "dtype", "shape", "name", "")]
    for array in arrays:
        shown = amount(array.buffer_bytes, pending_bytes(array))
        shape = shortened(format_shape(array.shape), _WIDEST_SHAPE)
        name = array.holder if holders else array.name or array.holder
        rows.append((shown, array.dtype, shape, name, traits(array, named=holders)))
    return rows


def table(arrays: Sequence[HeldArray], after: Iterable[str], *, holders: bool = False) -> str:
    rows = cells(arrays, holders=holders)
    sizes, dtypes, shapes = (max(len(row[i]) for row in rows) for i in range(3))
    width, lines = min(_WIDEST, terminal_width(_WIDEST)), []
    for shown, dtype, shape, name, notes in rows if arrays else ():
        start = f"{shown:>{sizes}}  {dtype:<{dtypes}}  {shape:<{shapes}}  "
        room = max(_WIDEST_SHAPE, width - len(start))
        line = start + shortened(printable(name), room)
        lines.append(f"{line} ({shortened(printable(notes), _WIDEST // 2)})" if notes else line)
    return wrapped(*lines, *after, width=width)
