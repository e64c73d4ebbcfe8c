"""The `pyarray` command."""

import argparse
import gc
import os
import signal
import sys
from contextlib import suppress
from itertools import chain
from typing import Any, NoReturn

from pyarray._base.errors import BadValueError, PyArrayError
from pyarray._base.files import replacing
from pyarray._base.logger import get_logger
from pyarray._base.text import printable
from pyarray._budget.guard import budget
from pyarray._config import config
from pyarray._diagnosis.cluster import Cluster
from pyarray._diagnosis.recorder import record
from pyarray._diagnosis.report import LeakReport
from pyarray._inspection import storage
from pyarray._reporters import chrome
from pyarray._reporters.log import log_arrays
from pyarray._reporters.page import page

from .config import describe
from .inputs import change, expand, read, read_all, timeline_of
from .launch import launch


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("pyarray", description="Explain why MLX memory grows.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    run = commands.add_parser(
        "run",
        help="run a program as python does, then report its growth",
        usage="pyarray run [options] (script | -m module) [args ...]",
        epilog="Send the process SIGUSR1 to log its live memory without stopping it.",
        allow_abbrev=False,
    )
    show = commands.add_parser(
        "show", help="explain a snapshot, a recording or all ranks' recordings"
    )
    diff = commands.add_parser("diff", help="show what changed between two files, by holder")
    report = commands.add_parser("report", help="draw a file, or the change between two, as a page")
    export = commands.add_parser("export", help="write a recording as a Chrome trace, for Perfetto")
    for command, action, name in (
        (report, _report, "report.html"),
        (export, _export, "trace.json"),
    ):
        command.set_defaults(action=action)
        command.add_argument("files", nargs="+", metavar="FILE")
        command.add_argument(
            "-o", "--output", default=name, metavar="FILE", help=f"default: {name}"
        )
    run.add_argument("-o", "--output", metavar="FILE", help="record a timeline as the program goes")
    for command, action in ((run, _run), (show, _show), (diff, _diff)):
        command.set_defaults(action=action)
        command.add_argument("--json", action="store_true", help="report as one line of JSON")
    for command in (run, show):
        command.add_argument(
            "--fail-on-leak", action="store_true", help="exit with 1 if there is a finding"
        )
    for command in (run, show, report):
        command.add_argument(
            "--ignore",
            action="append",
            default=[],
            metavar="WHAT",
            help="a kind or a holder that is meant to grow; may be repeated",
        )
    run.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    run.add_argument("program", nargs=argparse.REMAINDER, help="the program and its arguments")
    run.add_argument(
        "--budget",
        nargs="?",
        const="",
        metavar="SIZE",
        help="stop the program over SIZE, or the configured budget",
    )
    show.add_argument("files", nargs="+", metavar="FILE")
    settings = commands.add_parser("config", help="print each setting, its source and the device")
    settings.add_argument("file", nargs="?", metavar="FILE", help="instead of the nearest one")
    settings.set_defaults(action=_config)
    diff.add_argument("earlier")
    diff.add_argument("later")
    return parser


def _render(result: Any, as_json: bool) -> str:
    public = {key: value for key, value in vars(result).items() if not key.startswith("_")}
    return storage.dumps(storage.header("report") | public) if as_json else repr(result)


def _run(options: argparse.Namespace) -> int:
    program = options.program[options.program[:1] == ["--"] :]
    if not program:
        raise BadValueError("Name a program: pyarray run script.py, or pyarray run -m module.")
    target, *arguments = program
    if not options.is_module and target != "-":
        os.stat(target)
        _refuse_to_overwrite([target], options.output, "recording", "script")
    guard = None
    if options.budget is not None:
        guard = budget(options.budget or config.Config.load().budget_bytes)
    recorder, parent = record(options.output, ignore=options.ignore), os.getpid()

    def log_soon(*_: object) -> None:
        # Not from the handler, which may have interrupted the program's own logging.
        recorder.errand = lambda: log_arrays(limit=20, holders=True)

    get_logger()  # Its imports must come before the program changes `sys.path`.
    signal.signal(signal.SIGUSR1, log_soon)
    gc.collect()  # Our own start-up should not decide when the program's first collection comes.
    with recorder:
        ending = launch(target, arguments, guard, is_module=options.is_module)
    if os.getpid() == parent:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        rank = "" if recorder.report.rank is None else f", rank {recorder.report.rank}"
        text = _render(recorder.report, options.json)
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


def _refuse_to_overwrite(inputs: list[str], output: str | None, new: str, old: str) -> None:
    if output and os.path.exists(output) and any(os.path.samefile(output, i) for i in inputs):
        raise BadValueError(f"The {new} would overwrite the {old}. Choose another -o FILE.")


def _show(options: argparse.Namespace) -> int:
    content = read_all(expand(options.files), options.ignore)
    print(_render(content, options.json))
    reports = content.ranks if isinstance(content, Cluster) else [content]
    return int(
        options.fail_on_leak and any(isinstance(r, LeakReport) and r.findings for r in reports)
    )


def _diff(options: argparse.Namespace) -> int:
    print(_render(change(read(options.earlier), read(options.later)), options.json))
    return 0


def _report(options: argparse.Namespace) -> int:
    files = expand(options.files)
    _refuse_to_overwrite(files, options.output, "report", "file that it reads")
    content, names = read_all(files, options.ignore), [os.path.basename(file) for file in files]
    text = page(" to ".join([names[0], *names[1:][-1:]]), content)
    with replacing(options.output) as file:
        file.write(text.encode())
    print(f"Wrote {printable(options.output)}.")
    return 0


def _export(options: argparse.Namespace) -> int:
    files = expand(options.files)
    _refuse_to_overwrite(files, options.output, "trace", "recording")
    for path in files:
        os.stat(path)
    processes = (
        chrome.events(os.path.basename(path), number, timeline_of(path))
        for number, path in enumerate(files, 1)
    )
    with replacing(options.output) as file:
        chrome.write(file, chain.from_iterable(processes))
    print(f"Wrote {printable(options.output)}. Open it in Perfetto.")
    return 0


def _config(options: argparse.Namespace) -> int:
    print(describe(*config.load(options.file)))
    return 0


def _parse(given: list[str]) -> argparse.Namespace:
    """What follows `--budget` is its size only if it looks like one, and is not the program."""
    arguments = [
        "--budget="
        if word == "--budget" and (not after[:1].isdigit() or os.path.exists(after))
        else word
        for word, after in zip(given, [*given[1:], ""], strict=False)
    ]
    options = _parser().parse_args(arguments)
    if "program" in options:
        options.program = given[len(given) - len(options.program) :]
    return options


def main() -> int:
    options = _parse(sys.argv[1:])
    try:
        return int(options.action(options))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (PyArrayError, OSError) as error:
        print(f"pyarray: {printable(str(error))}", file=sys.stderr)
        return 2
