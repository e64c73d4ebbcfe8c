"""The `pyarray` command."""

import argparse
import gc
import os
import signal
import sys
import warnings
from contextlib import suppress
from typing import Any, NoReturn

from pyarray._diagnosis import recording
from pyarray._diagnosis.history import History
from pyarray._diagnosis.recorder import record
from pyarray._diagnosis.rules import diagnose
from pyarray._inspection import storage
from pyarray._inspection.sample import Sample
from pyarray._inspection.snapshot import Snapshot, difference
from pyarray._lifetime.errors import BadValueError, PyArrayError
from pyarray._lifetime.text import printable

from .launch import launch
from .log import log_arrays


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("pyarray", description="Explain why MLX memory grows.")
    commands = parser.add_subparsers(required=True, metavar="{run,show,diff}")
    run = commands.add_parser(
        "run",
        help="run a program as python does, then report its growth",
        usage="pyarray run [options] (script | -m module) [args ...]",
        epilog="Send the process SIGUSR1 to log its live memory without stopping it.",
        allow_abbrev=False,
    )
    show = commands.add_parser("show", help="explain a recording or a snapshot")
    diff = commands.add_parser("diff", help="show what changed between two files, by holder")
    run.add_argument("-o", "--output", metavar="FILE", help="record a timeline as the program goes")
    for command, action in ((run, _run), (show, _show), (diff, _diff)):
        command.set_defaults(action=action)
        command.add_argument("--json", action="store_true", help="report as one line of JSON")
    for command in (run, show):
        command.add_argument(
            "--fail-on-leak", action="store_true", help="exit with 1 if there is a finding"
        )
        command.add_argument(
            "--ignore",
            action="append",
            default=[],
            metavar="WHAT",
            help="a kind or a holder that is meant to grow; may be repeated",
        )
    run.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    run.add_argument("program", nargs=argparse.REMAINDER, help="the program and its arguments")
    show.add_argument("file")
    diff.add_argument("earlier")
    diff.add_argument("later")
    return parser


def _render(result: Any, as_json: bool) -> str:
    return storage.dumps(storage.header("report") | vars(result)) if as_json else repr(result)


def _run(options: argparse.Namespace) -> int:
    program = options.program[options.program[:1] == ["--"] :]
    if not program:
        raise BadValueError("Name a program: pyarray run script.py, or pyarray run -m module.")
    target, *arguments = program
    if not options.is_module and target != "-":
        os.stat(target)
        if (
            options.output
            and os.path.exists(options.output)
            and os.path.samefile(options.output, target)
        ):
            raise BadValueError("The recording would overwrite the script. Choose another -o FILE.")
    recorder, parent = record(options.output, ignore=options.ignore), os.getpid()

    def log_soon(*_: object) -> None:
        # Not from the handler, which may have interrupted the program's own logging.
        recorder.errand = lambda: log_arrays(limit=20, holders=True)

    signal.signal(signal.SIGUSR1, log_soon)
    gc.collect()  # Our own start-up should not decide when the program's first collection comes.
    with recorder:
        ending = launch(target, arguments, is_module=options.is_module)
    if os.getpid() == parent:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        text = _render(recorder.report, options.json)
        with open(2, "w", errors="backslashreplace", closefd=False) as stderr:
            print(text if options.json else f"\npyarray: {text}", file=stderr)
    if isinstance(ending, SystemExit) and ending.code in (None, 0):
        ending = None
    if ending:
        _end_with(ending)
    return int(options.fail_on_leak and bool(recorder.report.findings))


def _end_with(ending: BaseException) -> NoReturn:
    sys.excepthook = lambda *_: None  # It has been shown.
    raise ending if isinstance(ending, SystemExit | KeyboardInterrupt) else SystemExit(1)


def _read(path: str) -> Snapshot | list[Sample]:
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        storage.reading(path) as (kind, data, lines),
    ):
        result = storage.build(Snapshot, data) if kind == "snapshot" else recording.read(lines)
    for warning in caught:
        print(f"pyarray: warning: {warning.message}", file=sys.stderr)
    return result


def _show(options: argparse.Namespace) -> int:
    content = _read(options.file)
    if isinstance(content, Snapshot):
        print(_render(content, options.json))
        return 0
    report = diagnose(content, stepped=False, ignore=options.ignore)
    print(_render(report, options.json))
    return int(options.fail_on_leak and bool(report.findings))


def _diff(options: argparse.Namespace) -> int:
    earlier, later = (
        content if isinstance(content, Snapshot) else History(content, stepped=False).final
        for content in map(_read, (options.earlier, options.later))
    )
    print(_render(difference(later, earlier), options.json))
    return 0


def main() -> int:
    options = _parser().parse_args()
    try:
        return int(options.action(options))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (PyArrayError, OSError) as error:
        print(f"pyarray: {printable(str(error))}", file=sys.stderr)
        return 2
