"""`pyarray show`: explain a snapshot or a recording."""

import argparse
import sys
from contextlib import nullcontext, suppress

from pyarray._base.errors import BadValueError
from pyarray._diagnosis.cluster import Cluster
from pyarray._diagnosis.report import LeakReport
from pyarray._reporters import live

from . import follow
from .inputs import expand, read_all
from .output import render


def main(options: argparse.Namespace) -> int:
    if options.follow:
        content: object = _follow(options)
    else:
        content = read_all(expand(options.files), options.ignore)
    if content:
        print(render(content, options.json, options.verbose))
    reports = content.ranks if isinstance(content, Cluster) else [content]
    return int(
        options.fail_on_leak and any(isinstance(r, LeakReport) and r.findings for r in reports)
    )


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
