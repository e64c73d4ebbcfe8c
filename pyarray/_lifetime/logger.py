"""The logger that every event goes to."""

import logging
import sys
from collections.abc import Mapping
from typing import Any

import structlog

from . import ranks
from .text import Bytes, printable


def get_logger() -> Any:
    """The user's structlog configuration, or without one a console on stderr."""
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
