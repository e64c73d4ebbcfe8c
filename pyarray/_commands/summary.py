"""What `pyarray run` prints: the children's reports, and then the program's."""

from pyarray._base.wrapping import fitted
from pyarray._budget.guard import is_overrun
from pyarray._diagnosis.recorder import UNWATCHED_CHILDREN
from pyarray._diagnosis.report import LeakReport
from pyarray._inspection.wording import size

from .output import render
from .watch import Budget


def of_run(
    own: LeakReport,
    *,
    children: list[LeakReport] | None,
    started_pythons: bool,
    budget: Budget | None,
) -> list[LeakReport]:
    """`children` is None if they were not watched."""
    if children is not None:
        own.notes = [note for note in own.notes if note != UNWATCHED_CHILDREN]
    elif started_pythons and UNWATCHED_CHILDREN not in own.notes:
        own.notes.append(UNWATCHED_CHILDREN)
    reports = [*(children or ()), own]
    if growing := [str(report.child) for report in reports[:-1] if report.findings]:
        own.notes.append(f"Memory grew in child {', '.join(growing)}: see above.")
    for report in reports:
        report.running = own.running
        if budget and report.peak and is_overrun(report.peak.bytes, budget.bytes):
            note = f"The peak of {size(report.peak.bytes)} was over the budget of "
            hint = (
                "" if budget.strict else " --strict refuses such an evaluation, and --fit plans it."
            )
            report.notes.append(f"{note}{size(budget.bytes)}.{hint}")
    return reports


def text(report: LeakReport, as_json: bool) -> str:
    if as_json:
        return render(report, True)
    labels = ["pyarray"]
    labels += [] if report.rank is None else [f"rank {report.rank}"]
    labels += [f"child {report.child}"] if report.child else []
    labels += ["so far"] if report.running else []
    return fitted(f"\n{', '.join(labels)}: {report}")
