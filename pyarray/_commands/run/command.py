"""`pyarray run`: run a program, then report its growth. Importing this imports no MLX."""

import argparse
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from pyarray._base import forks, imports
from pyarray._base.errors import BadValueError, NoModelError
from pyarray._base.text import printable
from pyarray._commands.output import refuse_to_overwrite, write_aside
from pyarray._config.config import Config, is_soft, parse_budget
from pyarray._cpython import collector, final_report, observers
from pyarray._probe.extension import compiled
from pyarray._records.writer import Writer

from .children import Children, note_pythons
from .launch import launch
from .locate import script_for
from .process_watch import Budget, Watch, no_notes

# For a report so far to end. It may be waiting for a lock of the program's, which is now ending.
_PATIENCE_SECONDS = 10


def main(options: argparse.Namespace) -> int:
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        raise BadValueError("Name a program: pyarray run script.py, or pyarray run -m module.")
    target, *arguments = program
    if not options.is_module and target != "-":
        target = script_for(target, may_be_a_size=options.budget is True)
        refuse_to_overwrite([target], options.output, "recording", "script")
    budget = _budget(options)
    with imports.apart():
        run = _Run(options, budget)
    # Our own start-up should not decide when the program's first collection comes.
    collector.collect()
    try:
        budgeted = run.watch.budgeted() if budget else None
        ending = launch(target, arguments, budgeted, is_module=options.is_module)
        with suppress(Exception):  # The interpreter tries again, and says what went wrong.
            sys.stdout.flush()
    finally:
        final_report.run_final_report()
    if ending and not _is_success(ending):
        _end_with(ending)
    return int(options.fail_on_leak and run.has_findings)


def _budget(options: argparse.Namespace) -> Budget | None:
    has_size, strict, fit = isinstance(options.budget, str), options.strict, options.fit
    fit = fit or options.chunk or options.offload
    if options.budget is None and not (strict or fit or options.soft):
        return None
    soft = is_soft(has_size=has_size, strict=strict, fit=fit, soft=options.soft)
    size = parse_budget(options.budget) if has_size else vars(Config.load())
    if strict or fit:
        _check_the_model()
    return Budget(
        size, strict=strict, fit=fit, chunk=options.chunk, offload=options.offload, soft=soft
    )


def _check_the_model() -> None:
    """Raise if the model of evaluation cannot be compiled.

    Another process tries it, since compiling has to import MLX.
    """
    code = "from pyarray._model import loader; print(loader.problem() or '', end='')"
    package = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[3])!r})"
    command = [sys.executable, "-P", "-c", f"{package}; import pyarray; del sys.path[0]; {code}"]
    check = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=False)
    if check.stdout:
        raise NoModelError(os.fsdecode(check.stdout))


class _Run:
    """A watched run of a program. It reports when the program ends or is sent SIGUSR1."""

    def __init__(self, options: argparse.Namespace, budget: Budget | None) -> None:
        self.has_findings, self._reporting = False, threading.Lock()
        self._options, self._pid = options, os.getpid()
        writer = Writer(options.output) if options.output is not None else None
        if writer:
            os.register_at_fork(after_in_child=writer.close)
        self.watch = Watch(budget, options.ignore, redact=options.redact)
        notes: Callable[[], list[str]] = no_notes
        if not options.children:
            notes = partial(forks.notes, forks.started(), note_pythons())
        self.watch.record(lambda: writer, notes)
        final_report.arrange(partial(_never_failing, self._finish), self.watch.is_free)
        self._children = (
            Children.begin(options.output, budget, redact=options.redact)
            if options.children
            else None
        )
        if self._children:
            self._children.watch_forks(self.watch)
        # Not in the handler, which may have interrupted the program's own logging.
        so_far = partial(_never_failing, self._so_far)
        signal.signal(signal.SIGUSR1, lambda *_: observers.start(so_far))

    def _so_far(self) -> None:
        with self._reporting:
            self.watch.begin()
            with imports.apart():
                from pyarray._reporters.log import log_now

                log_now(limit=20, min_bytes=0, holders=True, in_flight=compiled.in_flight())
                if os.getpid() == self._pid:
                    self._print(running=True)

    def _finish(self) -> None:
        # Held for good: a thread that is inside MLX when Python exits aborts the process.
        self._reporting.acquire(timeout=_PATIENCE_SECONDS)
        try:
            if not self.watch.driver:
                self.watch.begin()
            with imports.apart():
                self.watch.end_recording()
                self._print(running=False)
        finally:
            if self._children:
                self._children.end()

    def _print(self, *, running: bool) -> None:
        from . import summary  # Not before the program runs: it imports much.

        if not (driver := self.watch.driver):
            return
        own = driver.report_so_far() if running else driver.report()
        ignore = self._options.ignore
        children = list(self._children.reports(ignore, running=running)) if self._children else []
        if growing := [str(report.child) for report in children if report.findings]:
            own.notes.append(f"Memory grew in child {', '.join(growing)}: see above.")
        if not running:
            self.has_findings = bool(own.findings or growing)
        texts = (summary.text(report, self._options) for report in (*children, own))
        write_aside("".join(f"{text}\n" for text in texts))


def _never_failing(report: Callable[[], None]) -> None:
    """Make the report, without letting a failure change how the program ends.

    A program may have asked to die of SIGPIPE, which a report behind `| head` must not bring on.
    """
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    try:
        report()
    except Exception as error:
        write_aside(f"pyarray: there is no report: {printable(repr(error))}\n")
    finally:
        if signal.SIGPIPE not in blocked:
            if signal.SIGPIPE in signal.sigpending():
                signal.sigwait([signal.SIGPIPE])
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPIPE])


def _is_success(ending: BaseException) -> bool:
    """Whether Python takes this exit code for success: None or the int 0, not 0.0 or NumPy's 0."""
    if not isinstance(ending, SystemExit):
        return False
    return ending.code is None or (isinstance(ending.code, int) and not ending.code)


def _end_with(ending: BaseException) -> NoReturn:
    sys.excepthook = lambda *_: None  # It has been shown.
    raise ending
