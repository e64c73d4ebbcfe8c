"""Live memory as structlog events, or as a table where structlog is not configured."""

import sys

from pyarray._arrays import track
from pyarray._base import ranks
from pyarray._base.logger import emit, is_configured
from pyarray._base.text import printable
from pyarray._holders import work
from pyarray._inspection import wording
from pyarray._inspection.census import ArrayRecord, Totals, census, largest
from pyarray._inspection.snapshot import Snapshot, take
from pyarray._lifetime import pins

from .table import table


def log_arrays(*, limit: int | None = None, min_bytes: int = 0, holders: bool = False) -> None:
    """List the live arrays, largest buffer first, and then totals that cover all of them.

    With a structlog configuration that is a `pyarray.array` event for each and `pyarray.totals`.
    Without one it is a table on stderr. `holders` adds the path that holds each array.
    It first waits for MLX's work in flight.
    """
    with work.waited_for() as is_settled:
        log_now(limit=limit, min_bytes=min_bytes, holders=holders, in_flight=not is_settled)


def log_now(*, limit: int | None, min_bytes: int, holders: bool, in_flight: bool) -> None:
    """The same, with no wait."""
    track.refresh()
    if is_configured():
        records, totals = _with_holders(in_flight) if holders else census(in_flight=in_flight)[:2]
        _log_events(largest(records, limit, min_bytes), totals)
    elif sys.stderr:
        taken = take(in_flight=in_flight, grouped=False)
        sys.stderr.write(f"{_as_table(taken, limit, min_bytes, holders)}\n")


def _kept_by_pins() -> list[str]:
    return [label for label, _ in pins.kept_alive()]


def _as_table(taken: Snapshot, limit: int | None, min_bytes: int, holders: bool) -> str:
    arrays = largest(taken.arrays, limit, min_bytes)
    rest = len(taken.arrays) - len(arrays)
    after = [f"and {wording.counted(rest, 'more array')}"] if arrays and rest else []
    after.append(f"{wording.totals(taken.totals)} Peak {wording.size(taken.totals.peak_bytes)}.")
    if kept := _kept_by_pins():
        after.append(printable(f"Kept alive by a pin: {', '.join(kept)}."))
    heading = "" if ranks.rank() is None else f"rank={ranks.rank()}\n"
    return heading + table(arrays, after, holders=holders)


def _with_holders(in_flight: bool) -> tuple[list[ArrayRecord], Totals]:
    taken = take(in_flight=in_flight, grouped=False)
    memory = dict(taken.totals)
    memory["held_bytes"] = memory["reachable_bytes"] + memory["garbage_bytes"]
    return list(taken.arrays), Totals(*(memory[key] for key in Totals.__match_args__))


def _log_events(records: list[ArrayRecord], totals: Totals) -> None:
    for record in records:
        event = dict(record)
        emit("info", "pyarray.array", **event | {"name": record.name or event.get("holder")})
    figures = {key: n for key, n in dict(totals).items() if n or key != "in_flight_bytes"}
    emit("info", "pyarray.totals", **figures, kept_by_pins=_kept_by_pins())
