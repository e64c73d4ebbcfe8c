"""The `pyarray` command."""

import io
import os
import sys

from pyarray._base import imports
from pyarray._base.errors import PyArrayError

_IN_A_FOLDER = {"run": ".run.command", "doctor": ".doctor.command"}


def main() -> int:
    # Under `python -m pyarray`, the working folder comes first on the path.
    with imports.apart():
        from importlib import import_module

        from pyarray._base.text import printable

        from .options import parse

        options = parse(sys.argv[1:])
        command = import_module(
            _IN_A_FOLDER.get(options.command, f".{options.command}"), __package__
        )
    # A name may be outside the terminal's encoding. Under `run`, stdout is the program's own.
    if options.command != "run" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(command.main(options))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (PyArrayError, OSError) as error:
        print(f"pyarray: {printable(str(error))}", file=sys.stderr)
        return 2
