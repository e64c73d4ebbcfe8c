"""What `pyarray run` prints: the children's reports, and then the program's."""

import argparse

from pyarray._base.text import size
from pyarray._budget.guard import is_overrun
from pyarray._diagnosis.report import LeakReport

from .output import render
from .watch import Budget


def text(report: LeakReport, options: argparse.Namespace, budget: Budget | None) -> str:
    if budget and report.peak and is_overrun(report.peak.bytes, budget.bytes):
        note = f"The peak of {size(report.peak.bytes)} was over the budget of {size(budget.bytes)}."
        hint = "" if budget.strict else " --strict refuses such an evaluation, and --fit plans it."
        report.notes.append(note + hint)
    if options.json:
        return render(report, True)
    labels = ["pyarray"]
    labels += [] if report.rank is None else [f"rank {report.rank}"]
    labels += [f"child {report.child}"] if report.child else []
    labels += ["so far"] if report.running else []
    return "\n" + report._text(in_full=options.verbose, heading=f"{', '.join(labels)}: ")
