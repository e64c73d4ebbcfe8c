"""Snapshots and their differences: plain data that holds no array."""

from dataclasses import dataclass

from pyarray._arrays import track
from pyarray._base.files import replacing
from pyarray._base.views import Plotted
from pyarray._base.wrapping import fitted
from pyarray._cpython import collector
from pyarray._cpython.locking import lock
from pyarray._holders import work
from pyarray._holders.paths import spelled
from pyarray._holders.roots import Roots

from . import storage, wording
from .census import ArrayRecord, columns, largest
from .sample import Group, Holder, Memory, Sample, by_holder
from .survey import Surveyor


@dataclass(slots=True)
class HeldArray(ArrayRecord):
    holder: str
    garbage: bool


@dataclass(repr=False)
class Diff(Plotted):
    """The change in each total, and in each holder that changed, largest first."""

    totals: Memory
    holders: list[Holder]

    def __repr__(self) -> str:
        rows = wording.holders(self.holders, signed=True) or ["  No holder changed."]
        return fitted(wording.totals(self.totals, signed=True), *rows)


def difference(later: "Snapshot | Sample", earlier: "Snapshot | Sample") -> Diff:
    changes: dict[tuple[str, ...], Group] = {}
    for sign, groups in ((1, later.groups), (-1, earlier.groups)):
        for group in groups:
            change = changes.setdefault(group.path, Group(group.path, group.via, group.fanout))
            change.arrays += sign * group.arrays
            change.buffer_bytes += sign * group.buffer_bytes
    totals = Memory(*(later.totals[key] - earlier.totals[key] for key in later.totals.keys()))  # noqa: SIM118
    return Diff(totals, by_holder(g for g in changes.values() if g.arrays or g.buffer_bytes))


@dataclass(repr=False)
class Snapshot(Plotted):
    """Every live array, largest buffer first, with totals that add up to MLX's counters."""

    totals: Memory
    groups: list[Group]
    arrays: list[HeldArray]

    @property
    def holders(self) -> list[Holder]:
        """The arrays grouped by holder, largest first."""
        return by_holder(self.groups)

    def __sub__(self, earlier: "Snapshot") -> Diff:
        return difference(self, earlier) if isinstance(earlier, Snapshot) else NotImplemented

    def save(self, path: storage.FilePath) -> None:
        """Write versioned JSON. A failure leaves an earlier file as it was."""
        with replacing(path) as file:
            file.write(storage.dumps(storage.header("snapshot") | vars(self)).encode() + b"\n")

    def __repr__(self) -> str:
        rows = wording.holders(self.holders)
        return fitted(wording.totals(self.totals), *rows, *wording.notes(self.groups))


def snapshot() -> Snapshot:
    """Every live MLX array and who holds it, once MLX's work in flight has ended.

    It evaluates nothing, and keeps nothing alive.
    """
    track.refresh()
    return take(in_flight=not work.wait())


def take(*, in_flight: bool, first: Roots | None = None, grouped: bool = True) -> Snapshot:
    """A snapshot that waits for nothing. What the `first` roots reach is named after them."""
    with lock, collector.paused():
        sample, arrays, paths, buffers = Surveyor().survey(first, grouped=grouped)
        garbage = [path[0].via == "cycle" for path in paths]
        held = list(map(HeldArray, *columns(arrays, buffers), map(spelled, paths), garbage))
        del arrays, paths
    totals = sample.totals.with_work_in_flight() if in_flight else sample.totals
    return Snapshot(totals, sample.groups, largest(held, None, 0))


def load_snapshot(path: storage.FilePath) -> Snapshot:
    """Read what `Snapshot.save` wrote."""
    with storage.reading(path) as (kind, data, _):
        if kind != "snapshot":
            raise ValueError(f"it is a {kind}, not a snapshot. Read it with `pyarray show`")
        return storage.build(Snapshot, data)
