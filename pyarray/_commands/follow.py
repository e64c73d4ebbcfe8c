"""`pyarray show --follow`: a recording's reports, as it is written."""

import os
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress

from pyarray._base.errors import BadFileError
from pyarray._diagnosis.judge import judge
from pyarray._diagnosis.recording import writer
from pyarray._diagnosis.report import LeakReport

from .inputs import unfinished

_POLL_SECONDS = 0.25
# A program that was started at the same moment needs this long for its first sample.
_PATIENCE_SECONDS = 15
# Each change has the whole file read again, so a long one is read less often.
_REST = 4


def reports(path: str, ignore: list[str]) -> Iterator[LeakReport]:
    """One for each change, until the program has ended."""
    deadline, size, had_writer = time.monotonic() + _PATIENCE_SECONDS, 0, False
    while not _has_begun(path) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    while True:
        start, has_writer = time.monotonic(), writer.is_being_written(path)
        is_gone, had_writer = had_writer and not has_writer, has_writer
        if (now := os.path.getsize(path)) != size or is_gone or not size:
            size = now
            with suppress(BadFileError) if has_writer else nullcontext():  # It has no sample yet.
                recording = unfinished(path)
                recording.running = not is_gone and not recording.end
                yield judge(recording, ignore)
                if not recording.running:
                    return
        time.sleep(_POLL_SECONDS + _REST * (time.monotonic() - start))


def _has_begun(path: str) -> bool:
    return os.path.exists(path) or not os.path.isdir(os.path.dirname(path) or ".")
