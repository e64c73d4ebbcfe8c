"""Reporting named scopes, sweeps and batches to the configured sink."""

import functools
import threading
import time
from contextlib import suppress
from typing import Any

import mlx.core as mx

from pyarray._base import events, ranks
from pyarray._base.logger import emit, is_configured
from pyarray._lifetime.result import SweepResult

from .settings import current

_sending = threading.local()
_warned_of: list[object] = []


@functools.cache
def listen() -> None:
    events.observers.append(_observe)


def _observe(kind: str, name: str | None) -> events.Ending | None:
    config = current()
    if (kind == "scope" and not name) or not config.enable_telemetry:
        return None
    sink, start = config.telemetry_sink, time.perf_counter()
    # Debug events go nowhere until structlog is configured. A sink may itself use scopes.
    if (type(sink) is str and not is_configured()) or vars(_sending):
        return None

    def end(result: SweepResult, facts: dict[str, Any]) -> None:
        figures = {
            "name": name,
            "seconds": time.perf_counter() - start,
            "freed_arrays": len(result.freed),
            "released_bytes": result.released_bytes,
            "active_bytes": mx.get_active_memory(),
            "peak_bytes": mx.get_peak_memory(),
        }
        _send(sink, f"pyarray.{kind}", figures | facts)

    return end


def _send(sink: Any, event: str, figures: dict[str, Any]) -> None:
    _sending.now = True
    try:
        if type(sink) is str:
            emit("debug", event, **figures)
        else:
            getattr(sink, "put_nowait", sink)({"event": event} | figures | ranks.tag())
    except Exception as error:
        if _warned_of != [id(sink)]:
            _warned_of[:] = [id(sink)]
            with suppress(Exception):
                emit("warning", "pyarray.telemetry", dropped=event, error=repr(error))
    finally:
        del _sending.now
