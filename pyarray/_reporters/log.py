"""Live memory as structlog events, or as a table where structlog is not configured."""

import sys

from pyarray._base import ranks
from pyarray._base.logger import emit, is_configured
from pyarray._base.text import printable
from pyarray._inspection import wording
from pyarray._inspection.census import ArrayRecord, Totals, census, largest
from pyarray._inspection.snapshot import snapshot
from pyarray._lifetime import pins

from .table import table


def log_arrays(*, limit: int | None = None, min_bytes: int = 0, holders: bool = False) -> None:
    """List the live arrays, largest buffer first, and then totals that cover all of them.

    With a structlog configuration that is a `pyarray.array` event for each and `pyarray.totals`.
    Without one it is a table on stderr. `holders` adds the path that holds each array.
    """
    if is_configured():
        _log_events(limit, min_bytes, holders)
    elif sys.stderr:
        sys.stderr.write(f"{_as_table(limit, min_bytes, holders)}\n")


def _kept_by_pins() -> list[str]:
    return [label for label, _ in pins.kept_alive()]


def _as_table(limit: int | None, min_bytes: int, holders: bool) -> str:
    taken = snapshot()
    arrays = largest(taken.arrays, limit, min_bytes)
    rest = len(taken.arrays) - len(arrays)
    after = [f"and {wording.counted(rest, 'more array')}"] if arrays and rest else []
    after.append(f"{wording.totals(taken.totals)} Peak {wording.size(taken.totals.peak_bytes)}.")
    if kept := _kept_by_pins():
        after.append(printable(f"Kept alive by a pin: {', '.join(kept)}."))
    heading = "" if ranks.rank() is None else f"rank={ranks.rank()}\n"
    return heading + table(arrays, after, holders=holders)


def _census_with_holders() -> tuple[list[ArrayRecord], Totals]:
    taken = snapshot()
    memory = dict(taken.totals)
    memory["held_bytes"] = memory["reachable_bytes"] + memory["garbage_bytes"]
    return list(taken.arrays), Totals(*(memory[key] for key in Totals.__match_args__))


def _log_events(limit: int | None, min_bytes: int, holders: bool) -> None:
    records, totals = _census_with_holders() if holders else census()[:2]
    for record in largest(records, limit, min_bytes):
        event = dict(record)
        emit("info", "pyarray.array", **event | {"name": record.name or event.get("holder")})
    figures = {key: n for key, n in dict(totals).items() if n or key != "in_flight_bytes"}
    emit("info", "pyarray.totals", **figures, kept_by_pins=_kept_by_pins())
