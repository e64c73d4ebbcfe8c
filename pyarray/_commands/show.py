"""`pyarray show`: explain a snapshot or a recording."""

import argparse
import sys
from contextlib import nullcontext, suppress

from pyarray._base.errors import BadValueError
from pyarray._base.text import printable
from pyarray._diagnosis.comparison import Comparison
from pyarray._diagnosis.report import LeakReport
from pyarray._inspection.snapshot import Snapshot
from pyarray._reporters import live

from . import follow
from .inputs import combined, expand, read
from .output import render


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
    with suppress(KeyboardInterrupt), live.screen(path) if on_screen else nullcontext() as draw:
        for report in follow.reports(path, options.ignore):
            if draw:
                draw(report)
            elif report.running:
                print(render(report, True) if options.json else live.line(report), flush=True)
    return report
