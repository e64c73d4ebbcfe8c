"""Snapshots: a ledger with a record for each array."""

from dataclasses import dataclass

from pyarray._arrays import track
from pyarray._base.display import Line, Note, Plotted, as_text
from pyarray._base.files import replacing
from pyarray._cpython import collector
from pyarray._cpython.locking import lock
from pyarray._holders import work
from pyarray._holders.paths import spelled
from pyarray._holders.roots import Roots

from . import storage, sums
from .census import ArrayRecord, columns, largest
from .ledger import Figures, Ledger, Memory, Row, unread_notes
from .redaction import redacted
from .sums import Holder, holder_lines
from .survey import Surveyor

_ROWS = 10


@dataclass(slots=True)
class HeldArray(ArrayRecord):
    holder: str
    garbage: bool


@dataclass(repr=False)
class Diff(Plotted):
    """The change in each total, and in each holder that changed, largest first."""

    totals: Memory
    holders: list[Holder]

    def _lines(self) -> list[Line]:
        rows = holder_lines(self.holders, _ROWS, signed=True) or [Note("  No holder changed.")]
        return [Figures(self.totals, signed=True), *rows]


def difference(later: Ledger, earlier: Ledger) -> Diff:
    changes: dict[tuple[str, ...], Row] = {}
    for sign, rows in ((1, later.rows), (-1, earlier.rows)):
        for row in rows:
            change = changes.setdefault(row.path, Row(row.path, row.via, row.fanout))
            change.arrays += sign * row.arrays
            change.buffer_bytes += sign * row.buffer_bytes
    totals = Memory(*(later.totals[key] - before for key, before in dict(earlier.totals).items()))
    return Diff(totals, sums.holders(r for r in changes.values() if r.arrays or r.buffer_bytes))


@dataclass(repr=False)
class Snapshot(Plotted):
    """Every live array, largest buffer first, with totals that add up to MLX's counters."""

    totals: Memory
    groups: list[Row]
    arrays: list[HeldArray]

    @property
    def holders(self) -> list[Holder]:
        """The arrays grouped by holder, largest first."""
        return sums.holders(self.groups)

    @property
    def _ledger(self) -> Ledger:
        return Ledger(self.totals, self.groups)

    def __sub__(self, earlier: "Snapshot") -> Diff:
        if not isinstance(earlier, Snapshot):
            return NotImplemented
        return difference(self._ledger, earlier._ledger)

    def save(self, path: storage.FilePath, *, redact: bool = False) -> None:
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


def snapshot() -> Snapshot:
    """Every live MLX array and who holds it, once MLX's work in flight has ended.

    It evaluates nothing, and keeps nothing alive.
    """
    track.refresh()
    return take(in_flight=not work.wait())


def take(*, in_flight: bool, first: Roots | None = None, with_rows: bool = True) -> Snapshot:
    """A snapshot that waits for nothing. What the `first` roots reach is named after them."""
    with lock, collector.paused():
        ledger, _, arrays, paths, buffers = Surveyor().survey(first, with_rows=with_rows)
        garbage = [path[0].via == "cycle" for path in paths]
        held = list(map(HeldArray, *columns(arrays, buffers), map(spelled, paths), garbage))
        del arrays, paths
    totals = ledger.totals.with_work_in_flight(in_flight)
    return Snapshot(totals, ledger.rows, largest(held, None, 0))


def load_snapshot(path: storage.FilePath) -> Snapshot:
    """Read what `Snapshot.save` wrote."""
    with storage.reading(path) as (kind, data, _):
        if kind != "snapshot":
            raise ValueError(f"it is a {kind}, not a snapshot. Read it with `pyarray show`")
        return storage.build(Snapshot, data)
