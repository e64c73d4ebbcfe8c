"""The logger that every event goes to."""

import sys
from collections.abc import Mapping
from typing import Any

from . import ranks
from .text import Bytes, printable


def is_configured() -> bool:
    # Another thread may be halfway through importing it.
    return bool(getattr(sys.modules.get("structlog"), "is_configured", bool)())


def get_logger() -> Any:
    """The user's structlog configuration, or without one a console on stderr."""
    # These take longer to import than all the rest.
    import logging

    import structlog

    if structlog.is_configured():
        return structlog.get_logger("pyarray", **ranks.tag())
    console = structlog.dev.ConsoleRenderer(
        colors=sys.stderr is not None and sys.stderr.isatty(), sort_keys=False
    )
    return structlog.wrap_logger(
        structlog.PrintLogger(sys.stderr),
        processors=[console],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
    ).bind(**ranks.tag())


def fields(record: Mapping[str, Any]) -> dict[str, Any]:
    """The record with sizes that a console shows as such, and text that it cannot act on."""
    return {
        key: Bytes(value) if key.endswith("bytes") and value is not None else _safe(value)
        for key, value in record.items()
    }


def _safe(value: object) -> object:
    return printable(value) if isinstance(value, str) else value
