"""`pyarray run`: run a program, then report its growth."""

import argparse
import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

from pyarray._base.errors import BadValueError
from pyarray._base.logger import get_logger
from pyarray._budget.guard import budget
from pyarray._config import config
from pyarray._cpython import collector
from pyarray._diagnosis.recorder import record
from pyarray._holders import threads
from pyarray._reporters.log import log_arrays

from .launch import launch
from .output import refuse_to_overwrite, render


def main(options: argparse.Namespace) -> int:
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        raise BadValueError("Name a program: pyarray run script.py, or pyarray run -m module.")
    target, *arguments = program
    if not options.is_module and target != "-":
        os.stat(target)
        refuse_to_overwrite([target], options.output, "recording", "script")
    guard = None
    if options.budget is not None:
        guard = budget(options.budget or config.Config.load().budget_bytes)
    recorder, parent = record(options.output, ignore=options.ignore), os.getpid()

    def log_soon(*_: object) -> None:
        # Not from the handler, which may have interrupted the program's own logging.
        threads.start_observer(lambda: log_arrays(limit=20, holders=True))

    get_logger()  # Its imports must come before the program changes `sys.path`.
    signal.signal(signal.SIGUSR1, log_soon)
    # Our own start-up should not decide when the program's first collection comes.
    collector.collect()
    with recorder:
        ending = launch(target, arguments, guard, is_module=options.is_module)
    if os.getpid() == parent:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        rank = "" if recorder.report.rank is None else f", rank {recorder.report.rank}"
        text = render(recorder.report, options.json)
        with open(2, "w", errors="backslashreplace", closefd=False) as stderr:
            print(text if options.json else f"\npyarray{rank}: {text}", file=stderr)
    if isinstance(ending, SystemExit) and ending.code in (None, 0):
        ending = None
    if ending:
        _end_with(ending)
    return int(options.fail_on_leak and bool(recorder.report.findings))


def _end_with(ending: BaseException) -> NoReturn:
    sys.excepthook = lambda *_: None  # It has been shown.
    raise ending if isinstance(ending, SystemExit | KeyboardInterrupt) else SystemExit(1)
