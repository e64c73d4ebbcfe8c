"""The one way that events reach structlog."""

import sys
from contextlib import suppress
from typing import Any

from . import ranks
from .text import Bytes, printable


def is_configured() -> bool:
    # Another thread may be halfway through importing it.
    ask = getattr(sys.modules.get("structlog"), "is_configured", None)
    return bool(ask and ask())


def get_logger() -> Any:
    """Return a logger with the user's structlog configuration, or else one for stderr."""
    # These take longer to import than all the rest.
    import logging

    import structlog

    if not structlog.is_configured():
        console = structlog.dev.ConsoleRenderer(
            colors=sys.stderr is not None and sys.stderr.isatty(), sort_keys=False
        )
        return structlog.wrap_logger(
            structlog.PrintLogger(sys.stderr),
            processors=[console],
            wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        ).bind(**ranks.tag())
    wrapper = structlog.get_config()["wrapper_class"]
    if wrapper is structlog.stdlib.AsyncBoundLogger:  # Its methods would have to be awaited.
        wrapper = structlog.stdlib.BoundLogger
    logger = structlog.wrap_logger(None, wrapper_class=wrapper, logger_factory_args=["pyarray"])
    return logger.bind(**ranks.tag())


def emit(level: str, event: str, /, **record: Any) -> None:
    """Log an event. A console shows its sizes in units, and its control characters escaped."""
    logger = get_logger()
    log = getattr(logger, level, None) or logger.msg  # Twisted has no levels.
    fields = {key: _shown(key, value) for key, value in record.items()}
    try:
        log(event, **fields)
    except KeyError as error:
        # `logging` keeps that key for the logger's own name, and refuses it among the extras.
        if "'name' in LogRecord" not in str(error) or "name" not in fields:
            raise
        log(event, pyarray_name=fields.pop("name"), **fields)


def emit_warning(event: str, /, **record: Any) -> None:
    """Log a warning. If the program's logging fails, the program still goes on."""
    with suppress(Exception):
        emit("warning", event, **record)


def _shown(key: str, value: Any) -> object:
    if key.endswith("bytes") and value is not None:
        return Bytes(value)
    return printable(value) if isinstance(value, str) else value
