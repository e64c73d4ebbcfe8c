"""A snapshot, and the difference between two."""

from dataclasses import dataclass
from typing import Any

from pyarray._base.display import Line, Note, Shown, as_text
from pyarray._base.files import FilePath, replacing
from pyarray._base.paths import Path
from pyarray._charts.by_holder import growth, treemap
from pyarray._records import storage, sums
from pyarray._records.array import HeldArray
from pyarray._records.redaction import redacted
from pyarray._records.sample import Figures, Memory, Row, Sample, unread_notes
from pyarray._records.sums import Holder, holder_lines
from pyarray._records.upgrades import Upgrader

_ROWS = 10


@dataclass(repr=False)
class Diff(Shown):
    """The change in each total, and in each holder that changed, largest first."""

    totals: Memory
    holders: list[Holder]

    def plot(self) -> Any:
        """Return a Plotly figure of what grew and what shrank. Needs the `plot` extra."""
        return growth(self.holders, self.totals)

    def _lines(self) -> list[Line]:
        rows = holder_lines(self.holders, _ROWS, signed=True) or [Note("  No holder changed.")]
        return [Figures(self.totals, signed=True), *rows]


def difference(later: Sample, earlier: Sample) -> Diff:
    changes: dict[Path, Row] = {}
    for sign, rows in ((1, later.rows), (-1, earlier.rows)):
        for row in rows:
            change = changes.setdefault(row.path, Row(row.path, row.via, row.fanout))
            change.arrays += sign * row.arrays
            change.buffer_bytes += sign * row.buffer_bytes
    totals = Memory(*(later.totals[key] - before for key, before in dict(earlier.totals).items()))
    return Diff(totals, sums.holders(r for r in changes.values() if r.arrays or r.buffer_bytes))


@dataclass(repr=False)
class Snapshot(Shown):
    """Every live array, largest buffer first, with totals that add up to MLX's counters."""

    totals: Memory
    groups: list[Row]
    arrays: list[HeldArray]

    @property
    def holders(self) -> list[Holder]:
        """Return the arrays grouped by holder, largest first."""
        return sums.holders(self.groups)

    @property
    def _sample(self) -> Sample:
        return Sample(self.totals, self.groups)

    def __sub__(self, earlier: "Snapshot") -> Diff:
        if not isinstance(earlier, Snapshot):
            return NotImplemented
        return difference(self._sample, earlier._sample)

    def plot(self) -> Any:
        """Return a Plotly treemap of the holders. Needs the `plot` extra."""
        return treemap(self._sample)

    def save(self, path: FilePath, *, redact: bool = False) -> None:
        """Write versioned JSON. A failure leaves an earlier file as it was.

        `redact` leaves out dict keys, and the names of arrays, which can be made of them.
        """
        fields = vars(redacted(self) if redact else self)
        with replacing(path) as file:
            file.write(storage.dumps(storage.header("snapshot") | fields).encode() + b"\n")

    def _lines(self, most: int | None = _ROWS) -> list[Line]:
        notes = map(Note, unread_notes(self.groups))
        return [Figures(self.totals), *holder_lines(self.holders, most), *notes]

    def _text(self, *, in_full: bool = False) -> str:
        return as_text(self._lines(None if in_full else _ROWS))


def from_json(data: object) -> Snapshot:
    return storage.build(Snapshot, data, Upgrader().upgrade)


def load_snapshot(path: FilePath) -> Snapshot:
    """Read what `Snapshot.save` wrote."""
    with storage.reading(path) as (kind, data, _):
        if kind != "snapshot":
            raise ValueError(f"it is a {kind}, not a snapshot. Read it with `pyarray show`")
        return from_json(data)
