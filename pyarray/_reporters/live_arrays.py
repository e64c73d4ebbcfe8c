"""`live_arrays`, whose result shows as a table."""

from collections.abc import Iterable
from typing import Any

from pyarray._arrays import track
from pyarray._base.display import Note, framed
from pyarray._base.markup import tag
from pyarray._base.paths import Via, unnamed
from pyarray._inspection.census import ArrayList, list_arrays
from pyarray._inspection.sampler import Sampler
from pyarray._records.array import ArrayRecord, HeldArray, largest

from .table import ROWS, cells, left_out, table


class LiveArrays(list[ArrayRecord]):
    """A list of arrays' records that shows as a table. Their holders are looked up only then."""

    def __init__(self, records: Iterable[ArrayRecord], taken: ArrayList) -> None:
        super().__init__(records)
        self._taken = taken

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return LiveArrays(found, self._taken) if isinstance(index, slice) else found

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def _first_rows(self) -> list[HeldArray]:
        references = dict(zip(map(id, self._taken.records), self._taken.arrays, strict=True))
        _, _, (arrays, _), paths, *_ = Sampler().take(with_rows=False)
        found = dict(zip(map(id, arrays), paths, strict=True))
        rows = []
        for record in self[:ROWS]:
            reference = references.get(id(record))
            path = found.get(id(reference and reference())) or unnamed("gone since")
            rows.append(HeldArray(**record, _path=path, garbage=path[0].via is Via.CYCLE))
        return rows

    def __repr__(self) -> str:
        return table(self._first_rows(), left_out(len(self), "array")) or "[]"

    def _repr_html_(self) -> str:
        head, *rows = cells(self._first_rows(), holders=False)
        styles = ".pa-size", "", "", ".pa-name", ".pa-note"
        lines = [
            tag("tr", *(tag(cell + style, text) for style, text in zip(styles, row, strict=True)))
            for cell, row in [("th", head), *(("td", row) for row in rows)]
        ]
        more = (Note(text).html() for text in left_out(len(self), "array"))
        return framed(tag("table.pa-table", *lines), *more)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Show the table in IPython, which would otherwise print this as a plain list."""
        printer.text(repr(self))


def live_arrays(*, limit: int | None = None, min_bytes: int = 0) -> list[ArrayRecord]:
    """A record for every MLX array in the process, largest buffer first. Evaluates nothing."""
    track.refresh()
    taken = list_arrays()
    return LiveArrays(largest(taken.records, limit, min_bytes), taken)
