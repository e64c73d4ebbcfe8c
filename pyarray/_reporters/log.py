"""Live memory as structlog events."""

from pyarray._base.logger import fields, get_logger
from pyarray._inspection.census import ArrayRecord, Totals, census, largest
from pyarray._inspection.snapshot import snapshot
from pyarray._lifetime import pins


def _census_with_holders() -> tuple[list[ArrayRecord], Totals]:
    taken = snapshot()
    memory = dict(taken.totals)
    memory["held_bytes"] = memory["reachable_bytes"] + memory["garbage_bytes"]
    return list(taken.arrays), Totals(*(memory[key] for key in Totals.__match_args__))


def log_arrays(*, limit: int | None = None, min_bytes: int = 0, holders: bool = False) -> None:
    """Log a `pyarray.array` event per array, largest buffer first, then `pyarray.totals`.

    The totals cover every array, whatever `limit` and `min_bytes` leave out. With `holders`, each
    event has the path that holds the array, which also names an array that has no name.
    """
    records, totals = _census_with_holders() if holders else census()
    logger = get_logger()
    for record in largest(records, limit, min_bytes):
        event = dict(record)
        logger.info("pyarray.array", **fields(event | {"name": record.name or event.get("holder")}))
    kept = [label for label, _ in pins.kept_alive()]
    figures = {key: n for key, n in dict(totals).items() if n or key != "in_flight_bytes"}
    logger.info("pyarray.totals", **fields(figures), kept_by_pins=kept)
