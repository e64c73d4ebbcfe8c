"""Running Python and the `pyarray` command."""

import io
import os
import socket
import subprocess
import sys
import textwrap
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

from pyarray._commands import cli

ROOT = Path(__file__).parents[2]
NO_BYTECODE = "-B"  # Under a limit on the size of files, Python leaves its own cut short.


def with_python_path(folder):
    """The environment with this folder first. MLX itself may be on the rest of the path."""
    folders = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(folders)}


def python(*args, **options):
    options = {"capture_output": True, "text": True, "timeout": 600} | options
    return subprocess.run([sys.executable, *map(str, args)], **options)


def pyarray(*args, **options):
    return python("-m", "pyarray", *args, **options)


def command(*args):
    """`pyarray`, in this process, for the commands that run no program."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), mock.patch("sys.argv", ["", *map(str, args)]):
        status = cli.main()
    return subprocess.CompletedProcess(args, status, out.getvalue(), err.getvalue())


def run_code(code, *flags, **options):
    result = python(*flags, "-c", textwrap.dedent(code), **options)
    assert result.returncode == 0, result.stderr
    return result


def on_two_ranks(folder, script, *launcher):
    (folder / "script.py").write_text(script)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(20_000 + probe.getsockname()[1] % 10_000)
    command = [Path(sys.executable).with_name("mlx.launch"), "-n", "2", "--backend", "ring"]
    command += ["--starting-port", port, "--", sys.executable, *launcher, "script.py"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
