"""What `pyarray run` prints: the children's reports, and then the program's."""

import argparse

from pyarray._commands.output import render
from pyarray._diagnosis.report import LeakReport


def text(report: LeakReport, options: argparse.Namespace) -> str:
    if options.json:
        return render(report, True)
    labels = ["pyarray"]
    labels += [] if report.rank is None else [f"rank {report.rank}"]
    labels += [f"child {report.child}"] if report.child else []
    labels += ["so far"] if report.running else []
    return "\n" + report._text(in_full=options.verbose, heading=f"{', '.join(labels)}: ")
