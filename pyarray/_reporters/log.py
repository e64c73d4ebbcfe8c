"""Live memory as structlog events, or as a table where structlog is not configured."""

import sys
from collections.abc import Sequence

from pyarray._arrays import track
from pyarray._base import ranks
from pyarray._base.logger import emit, is_configured
from pyarray._base.text import counted, format_bytes, printable
from pyarray._diagnosis.snapshot import Snapshot
from pyarray._holders import in_flight
from pyarray._inspection.census import list_arrays
from pyarray._inspection.snapshot import take
from pyarray._lifetime import pins
from pyarray._records.array import ArrayRecord, largest
from pyarray._records.sample import Figures, Memory

from .table import table


def log_arrays(*, limit: int | None = None, min_bytes: int = 0, holders: bool = False) -> None:
    """List the live arrays, largest buffer first, and then totals that cover all of them.

    With a structlog configuration that is a `pyarray.array` event for each and `pyarray.totals`.
    Without one it is a table on stderr. `holders` adds the path that holds each array.
    It first waits for MLX's work in flight.
    """
    with in_flight.waited_for() as is_settled:
        log_now(limit=limit, min_bytes=min_bytes, holders=holders, in_flight=not is_settled)


def log_now(*, limit: int | None, min_bytes: int, holders: bool, in_flight: bool) -> None:
    """Log the live arrays as `log_arrays` does, without waiting for MLX's work."""
    track.refresh()
    if is_configured() and not holders:
        records, totals, _ = list_arrays()
        _log_events(largest(records, limit, min_bytes), totals.with_work_in_flight(in_flight))
        return
    taken = take(in_flight=in_flight, with_rows=False)
    if is_configured():
        _log_events(largest(taken.arrays, limit, min_bytes), taken.totals)
    elif sys.stderr:
        sys.stderr.write(f"{_as_table(taken, limit, min_bytes, holders)}\n")


def _kept_by_pins() -> list[str]:
    return [label for label, _ in pins.kept_alive()]


def _as_table(taken: Snapshot, limit: int | None, min_bytes: int, holders: bool) -> str:
    arrays = largest(taken.arrays, limit, min_bytes)
    rest = len(taken.arrays) - len(arrays)
    after = [f"and {counted(rest, 'more array')}"] if arrays and rest else []
    after += Figures(taken.totals).text()
    after[-1] += f" Peak {format_bytes(taken.totals.peak_bytes)}."
    if kept := _kept_by_pins():
        after.append(printable(f"Kept alive by a pin: {', '.join(kept)}."))
    heading = "" if ranks.rank() is None else f"rank={ranks.rank()}\n"
    return heading + table(arrays, after, holders=holders)


def _log_events(records: Sequence[ArrayRecord], totals: Memory) -> None:
    for record in records:
        event = dict(record)
        emit("info", "pyarray.array", **event | {"name": record.name or event.get("holder")})
    figures = {key: n for key, n in totals._logged().items() if n or key != "in_flight_bytes"}
    emit("info", "pyarray.totals", **figures, kept_by_pins=_kept_by_pins())
