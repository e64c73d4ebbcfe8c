"""Snapshots: a sample with a record for each array."""

from pyarray._arrays import track
from pyarray._base.paths import Via
from pyarray._cpython import collector
from pyarray._cpython.locking import lock
from pyarray._diagnosis.snapshot import Snapshot
from pyarray._holders import in_flight
from pyarray._holders.roots import Roots
from pyarray._records.array import HeldArray, largest

from .sampler import Sampler


def snapshot() -> Snapshot:
    """Every live MLX array and who holds it, once MLX's work in flight has ended.

    It evaluates nothing, and keeps nothing alive.
    """
    track.refresh()
    return take(in_flight=not in_flight.wait())


def take(*, in_flight: bool, first: Roots | None = None, with_rows: bool = True) -> Snapshot:
    """Return a snapshot without waiting. What the `first` roots reach is named after them."""
    with lock, collector.paused():
        sample, _, counted, paths, *_ = Sampler().take(first, with_rows=with_rows)
        garbage = [path[0].via is Via.CYCLE for path in paths]
        held = list(map(HeldArray, *counted.columns(), paths, garbage))
        del counted
    totals = sample.totals.with_work_in_flight(in_flight)
    return Snapshot(totals, sample.rows, largest(held, None, 0))
