"""Live memory as structlog events."""

import logging
import sys
from collections.abc import Mapping
from typing import Any

import structlog

from pyarray._inspection.census import ArrayRecord, Totals, census, largest
from pyarray._inspection.snapshot import snapshot
from pyarray._lifetime import pins
from pyarray._lifetime.text import Bytes, printable


def get_logger() -> Any:
    """The user's structlog configuration, or without one a console on stderr."""
    if structlog.is_configured():
        return structlog.get_logger("pyarray")
    console = structlog.dev.ConsoleRenderer(
        colors=sys.stderr is not None and sys.stderr.isatty(), sort_keys=False
    )
    return structlog.wrap_logger(
        structlog.PrintLogger(sys.stderr),
        processors=[console],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
    )


def fields(record: Mapping[str, Any]) -> dict[str, Any]:
    """The record with sizes that a console shows as such, and text that it cannot act on."""
    return {
        key: Bytes(value) if key.endswith("bytes") and value is not None else _safe(value)
        for key, value in record.items()
    }


def _safe(value: object) -> object:
    return printable(value) if isinstance(value, str) else value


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
    logger.info("pyarray.totals", **fields(dict(totals)), kept_by_pins=kept)
