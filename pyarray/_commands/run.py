"""`pyarray run`: run a program, then report its growth."""

import argparse
import os
import signal
import sys
import threading
from contextlib import suppress
from typing import NoReturn

from pyarray._base.errors import BadValueError
from pyarray._base.logger import get_logger
from pyarray._base.wrapping import fitted
from pyarray._budget.guard import Guard, budget
from pyarray._config import config
from pyarray._cpython import collector, endings
from pyarray._diagnosis.recorder import UNWATCHED_CHILDREN, record
from pyarray._diagnosis.report import LeakReport
from pyarray._holders import threads
from pyarray._inspection.wording import size
from pyarray._reporters.log import log_arrays

from .children import Children, note_pythons
from .launch import launch
from .output import refuse_to_overwrite, render

# For a report so far to end. It may be waiting for a lock of the program's, which is now ending.
_PATIENCE_SECONDS = 10


def main(options: argparse.Namespace) -> int:
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        raise BadValueError("Name a program: pyarray run script.py, or pyarray run -m module.")
    target, *arguments = program
    if not options.is_module and target != "-":
        os.stat(target)
        refuse_to_overwrite([target], options.output, "recording", "script")
    guard = _guard(options)
    get_logger()  # Its imports must come before the program changes `sys.path`.
    # Our own start-up should not decide when the program's first collection comes.
    collector.collect()
    watch = _Watch(options, guard)
    try:
        ending = launch(target, arguments, guard, is_module=options.is_module)
        with suppress(OSError, ValueError):
            sys.stdout.flush()
    finally:
        endings.speak()
    if isinstance(ending, SystemExit) and ending.code in (None, 0):
        ending = None
    if ending:
        _end_with(ending)
    return int(options.fail_on_leak and watch.has_findings)


def _guard(options: argparse.Namespace) -> Guard | None:
    if options.budget is not None:
        return budget(options.budget or config.Config.load().budget_bytes, strict=options.strict)
    if options.strict:
        raise BadValueError("--strict needs a budget: pyarray run --budget SIZE --strict ...")
    return None


class _Watch:
    """It records from now on, and reports when the program ends or is sent SIGUSR1."""

    def __init__(self, options: argparse.Namespace, guard: Guard | None) -> None:
        self.has_findings, self._reporting = False, threading.Lock()
        self._options, self._guard, self._pid = options, guard, os.getpid()
        self._recorder = record(options.output, ignore=options.ignore).__enter__()
        endings.arrange(self._finish, self._recorder._is_free)
        self._children = None
        if options.children:
            limit = guard.bytes if guard else None
            self._children = Children.begin(options.output, limit, options.strict)
            self._children.watch_forks()
        self._pythons = [] if options.children else note_pythons()
        # Not in the handler, which may have interrupted the program's own logging.
        signal.signal(signal.SIGUSR1, lambda *_: threads.start_observer(self._so_far))

    def _so_far(self) -> None:
        with self._reporting:
            log_arrays(limit=20, holders=True)
            if os.getpid() == self._pid:
                self._print(self._recorder._report_so_far())

    def _finish(self) -> None:
        # Held for good: a thread that is inside MLX when Python exits aborts the process.
        self._reporting.acquire(timeout=_PATIENCE_SECONDS)
        self._recorder.__exit__()
        self.has_findings = self._print(self._recorder.report)
        if self._children:
            self._children.end()

    def _print(self, own: LeakReport) -> bool:
        """The children's reports, then the program's. Returns whether any has a finding."""
        others = list(self._children.reports(self._options.ignore)) if self._children else []
        own.notes = [note for note in own.notes if note != UNWATCHED_CHILDREN or not self._children]
        if self._pythons and UNWATCHED_CHILDREN not in own.notes:
            own.notes.append(UNWATCHED_CHILDREN)
        if growing := [str(report.child) for report in others if report.findings]:
            own.notes.append(f"Memory grew in child {', '.join(growing)}: see above.")
        reports = [*others, own]
        for report in reports:
            report.running = own.running
            report.notes += self._on_budget(report)
        with open(2, "w", errors="backslashreplace", closefd=False) as stderr:
            stderr.write("".join(f"{self._text(report)}\n" for report in reports))
        return any(report.findings for report in reports)

    def _on_budget(self, report: LeakReport) -> list[str]:
        if not (self._guard and report.peak and self._guard.is_overrun(report.peak.bytes)):
            return []
        note = f"The peak of {size(report.peak.bytes)} was over the budget of "
        note += f"{size(self._guard.bytes)}."
        return [note if self._options.strict else f"{note} --strict refuses such an evaluation."]

    def _text(self, report: LeakReport) -> str:
        if self._options.json:
            return render(report, True)
        labels = ["pyarray"]
        labels += [] if report.rank is None else [f"rank {report.rank}"]
        labels += [f"child {report.child}"] if report.child else []
        labels += ["so far"] if report.running else []
        return fitted(f"\n{', '.join(labels)}: {report}")


def _end_with(ending: BaseException) -> NoReturn:
    sys.excepthook = lambda *_: None  # It has been shown.
    raise ending
