"""The options of each command."""

import argparse
import os
import re

_NO_SIZE = "\0"  # No argument of a process can be this.


class _Version(argparse.Action):
    """The `--version` option. It looks the versions up only when given, since that imports MLX."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from .versions import versions

        print(versions())
        parser.exit()


def _add_estimate(estimate: argparse.ArgumentParser) -> None:
    estimate.epilog = "It downloads no weights. It exits with 0 if the model fits, and 1 if not."
    estimate.add_argument(
        "model", metavar="MODEL", help="a name on the Hugging Face Hub, a folder or a config.json"
    )
    estimate.add_argument(
        "--prompt-tokens", type=int, metavar="N", help="default: a table of several lengths"
    )
    estimate.add_argument(
        "--memory", metavar="SIZE", help="default: what this machine lets its GPU have"
    )
    for flag, what in (("--bits", "weights"), ("--kv-bits", "cache")):
        words = f"with the {what} quantized to B bits"
        estimate.add_argument(flag, type=int, choices=[2, 3, 4, 5, 6, 8], metavar="B", help=words)
    estimate.add_argument(
        "--batch-size", type=int, metavar="N", help="default: 1, or mlx-lm's own with --lora"
    )
    estimate.add_argument(
        "--prefill-step-size", type=int, metavar="N", help="how many tokens are read at a time"
    )
    estimate.add_argument("--lora", action="store_true", help="size a step of mlx_lm.lora")
    estimate.add_argument(
        "--num-layers", type=int, metavar="N", help="with --lora: how many to train, or -1 for all"
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "pyarray", description="Explain the memory of an MLX program, or make it fit a budget."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the versions and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    run = commands.add_parser(
        "run",
        help="run a program as python does, and report on its memory",
        usage="pyarray run [options] (script | command | -m module) [args ...]",
        epilog="Send the process SIGUSR1 for its live arrays and the report so far.",
        allow_abbrev=False,
    )
    estimate = commands.add_parser("estimate", help="say whether a model of mlx-lm fits")
    _add_estimate(estimate)
    attach = commands.add_parser("attach", help="watch a running process for a while, then report")
    attach.add_argument("pid", type=int, metavar="PID")
    attach.add_argument(
        "--for", dest="seconds", type=float, default=30.0, metavar="SECONDS", help="default: 30"
    )
    show = commands.add_parser(
        "show", help="explain a snapshot, a recording or all ranks' recordings"
    )
    diff = commands.add_parser("diff", help="show how the peak and the holders changed")
    report = commands.add_parser("report", help="draw a file, or the change between two, as a page")
    export = commands.add_parser("export", help="write a recording as a Chrome trace, for Perfetto")
    for command, name in ((report, "report.html"), (export, "trace.json")):
        command.add_argument("files", nargs="+", metavar="FILE")
        command.add_argument(
            "-o", "--output", default=name, metavar="FILE", help=f"default: {name}"
        )
    for command in (run, attach):
        command.add_argument("-o", "--output", metavar="FILE", help="keep a recording")
    for command in (run, attach, show, diff, estimate):
        command.add_argument("--json", action="store_true", help="report as one line of JSON")
    for command in (run, attach, show):
        command.add_argument("-v", "--verbose", action="store_true", help="show every row")
        command.add_argument(
            "--fail-on-leak", action="store_true", help="exit with 1 if there is a finding"
        )
    for command in (run, attach, show, report):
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
        const=True,
        metavar="SIZE",
        help="raise in a call that goes over SIZE, or the configured budget",
    )
    run.add_argument(
        "--strict", action="store_true", help="refuse an evaluation that would go over the budget"
    )
    run.add_argument(
        "--soft",
        action="store_true",
        help="never raise: go over the budget by as little as can be, and warn",
    )
    run.add_argument(
        "--fit",
        action="store_true",
        help="keep each evaluation within the budget: same results. Soft if there is no SIZE",
    )
    run.add_argument(
        "--chunk",
        action="store_true",
        help="as --fit, and compute in pieces what is still too large: values change by rounding "
        "alone, and random numbers stay the same",
    )
    run.add_argument(
        "--offload",
        action="store_true",
        help="as --fit, and leave weights in their safetensors files until they are needed: same "
        "results",
    )
    run.add_argument("--children", action="store_true", help="also watch the Pythons it starts")
    run.add_argument("--redact", action="store_true", help="leave out dict keys and source lines")
    show.add_argument("--follow", action="store_true", help="keep showing it as it is recorded")
    show.add_argument("files", nargs="+", metavar="FILE")
    settings = commands.add_parser("config", help="print each setting, its source and the device")
    settings.add_argument("file", nargs="?", metavar="FILE", help="instead of the nearest one")
    commands.add_parser("doctor", help="check on this machine what pyarray assumes of MLX")
    diff.add_argument(
        "--fail-on-rise",
        metavar="LIMIT",
        help="exit with 1 if the peak rose by more than a share such as 10%%, or a size",
    )
    diff.add_argument("earlier")
    diff.add_argument("later")
    return parser


def _is_meant_as_a_size(word: str | None) -> bool:
    """Whether a word looks like a size, even a negative or an empty one, and names no file."""
    is_like_one = word is not None and re.match(r"\s*([-+]?\.?\d|$)", word)
    return bool(is_like_one) and not os.path.exists(word or "")


def parse(given: list[str]) -> argparse.Namespace:
    """Parse the command line. The word after `--budget` may be its size, or else the program."""
    arguments = given.copy()
    for i, (word, after) in enumerate(zip(given, [*given[1:], None], strict=False)):
        if word == "--budget" and not _is_meant_as_a_size(after):
            arguments[i] = f"--budget={_NO_SIZE}"
        elif word == "--budget":  # As two words, a negative size would be taken for an option.
            arguments[i] = arguments[i + 1] = f"--budget={after}"
    options = _parser().parse_args(arguments)
    if getattr(options, "budget", None) == _NO_SIZE:
        options.budget = True
    if "program" in options:
        options.program = given[len(given) - len(options.program) :]
    return options
