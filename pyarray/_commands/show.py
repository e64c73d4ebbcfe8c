"""`pyarray show`: explain a snapshot or a recording."""

import argparse
import os
import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress

from pyarray._base.errors import BadFileError, BadValueError
from pyarray._base.text import printable
from pyarray._diagnosis.comparison import Comparison
from pyarray._diagnosis.judge import judge
from pyarray._diagnosis.report import LeakReport
from pyarray._diagnosis.snapshot import Snapshot
from pyarray._records import writer
from pyarray._reporters import follow

from .inputs import combined, expand, read, unfinished
from .output import render

_POLL_SECONDS = 0.25
# A program that was started at the same moment needs this long for its first sample.
_PATIENCE_SECONDS = 15
# Each change has the whole file read again, so a long one is read less often.
_REST = 4


def main(options: argparse.Namespace) -> int:
    contents: list[Snapshot | LeakReport]
    if options.follow:
        paths, contents = options.files, [report] if (report := _follow(options)) else []
    else:
        paths = expand(options.files)
        contents = [read(path, options.ignore) for path in paths]
    if not contents:
        return 0
    print(render(shown := combined(contents), options.json, options.verbose))
    leaks = [
        (path, content)
        for path, content in zip(paths, contents, strict=True)
        if options.fail_on_leak and isinstance(content, LeakReport) and content.findings
    ]
    for path, report in leaks if isinstance(shown, Comparison) else ():  # It shows no findings.
        print(printable(f"pyarray: {path} has a finding: {report._summary}"), file=sys.stderr)
    return int(bool(leaks))


def _follow(options: argparse.Namespace) -> LeakReport | None:
    """Show each report until the program ends or Ctrl-C is pressed, and return the last."""
    if len(options.files) > 1:
        raise BadValueError("--follow takes one recording.")
    path, report = options.files[0], None
    on_screen = sys.stdout.isatty() and not options.json
    with suppress(KeyboardInterrupt), follow.screen(path) if on_screen else nullcontext() as draw:
        for report in _reports(path, options.ignore):
            if draw:
                draw(report)
            elif report.running:
                print(render(report, True) if options.json else follow.line(report), flush=True)
    return report


def _reports(path: str, ignore: list[str]) -> Iterator[LeakReport]:
    """Yield a report each time that the recording changes, until the program has ended."""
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
