"""`pyarray attach`: watch a process that is already running. `guest.py` is what runs inside it."""

import argparse
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pyarray._base.errors import BadValueError, PyArrayError
from pyarray._cpython import process
from pyarray._diagnosis.judge import judge
from pyarray._records import writer

from .inputs import expand, unfinished
from .output import render

_PATIENCE_SECONDS = 10
_POLL_SECONDS = 0.05

# The target runs this between two of its own instructions, so the work goes to another thread.
_SCRIPT = """
def visit(folder, output, host):
    import os, sys

    try:
        os.rename(folder + "/wanted", folder + "/arrived")
    except OSError:
        return
    try:
        if "mlx.core" not in sys.modules:
            raise RuntimeError("it has not imported MLX")
        try:
            from pyarray._commands import guest
        except ImportError as error:
            problem = "pyarray is not installed in its environment, or is too old"
            raise RuntimeError(f"{{problem}} ({{error}}). Install it for {{sys.executable}}")
        guest.begin(folder, output, host)
    except Exception as error:
        with open(folder + "/problem", "w") as file:
            file.write(str(error))
        os.rename(folder + "/problem", folder + "/failed")


__import__("_thread").start_new_thread(visit, {arguments!a})
"""


def main(options: argparse.Namespace) -> int:
    if not hasattr(sys, "remote_exec"):
        raise PyArrayError(
            "attach needs Python 3.14 or later, both for this command and for the process. "
            "With an older one, start the program with `pyarray run`, and send it SIGUSR1."
        )
    if not 0 < options.seconds < float("inf"):
        raise BadValueError(f"--for must be a number of seconds above 0, not {options.seconds}.")
    if not 0 < options.pid < 2**31 or not process.exists(options.pid):
        raise BadValueError(f"There is no process {options.pid}.")
    visit = _Visit(options.pid, options.output)
    try:
        visit.begin()
        print(
            f"Watching {options.pid} for {options.seconds:g} s, or until Ctrl-C.", file=sys.stderr
        )
        with suppress(KeyboardInterrupt):
            visit.wait(options.seconds)
        visit.end()
        recording = unfinished(visit.recording)
    finally:
        visit.tidy()
    recording.running = process.exists(options.pid)
    report = judge(recording, options.ignore)
    print(render(report, options.json, options.verbose))
    return int(options.fail_on_leak and bool(report.findings))


class _Visit:
    """One attachment to a process. The two sides signal through file names in a private folder."""

    def __init__(self, pid: int, output: str | None) -> None:
        self._pid, self._folder = pid, Path(tempfile.mkdtemp(prefix="pyarray-"))
        self._output = os.path.abspath(output or self._folder / "run.jsonl")
        self._is_script_queued = False

    @property
    def recording(self) -> str:
        """The path of the recording. Under `mlx.launch`, the target has added its rank to it."""
        return expand([self._output])[0]

    def begin(self) -> None:
        script = self._folder / "script.py"
        script.write_text(_SCRIPT.format(arguments=(str(self._folder), self._output, os.getpid())))
        (self._folder / "wanted").touch()
        if os.geteuid() == 0 and "SUDO_UID" in os.environ:
            for path in (self._folder, script):
                os.chown(path, int(os.environ["SUDO_UID"]), -1)
        self._send(script)
        self._is_script_queued = True
        if not self.wait_until(lambda: self._has("arrived"), _PATIENCE_SECONDS):
            raise self._error(
                f"its main thread ran no Python in {_PATIENCE_SECONDS} s. Try again while it is "
                "at work, or start it with `pyarray run`"
            )
        self._is_script_queued = False
        if not self.wait_until(lambda: self._has("watching") or self._has("failed")):
            raise self._error("it has ended")
        if self._has("failed"):
            raise self._error((self._folder / "failed").read_text().rstrip("."))

    def _send(self, script: Path) -> None:
        try:
            vars(sys)["remote_exec"](self._pid, str(script))
        except (OSError, RuntimeError) as error:
            causes = [error, error.__cause__, error.__context__]
            if any(isinstance(cause, PermissionError) for cause in causes):
                raise self._error(
                    "permission was denied. It must be your own process. macOS also needs sudo, "
                    "and so does Linux unless kernel.yama.ptrace_scope is 0"
                ) from None
            raise self._error(
                "it must be a Python of the same version as this command's, with remote debugging "
                f"left on ({str(error).rstrip('.')})"
            ) from None

    def end(self) -> None:
        (self._folder / "watching").unlink(missing_ok=True)
        self.wait_until(lambda: not writer.is_being_written(self.recording))

    def tidy(self) -> None:
        if self._is_script_queued:  # The target would print an error if it woke to find none.
            (self._folder / "wanted").unlink(missing_ok=True)
        else:
            shutil.rmtree(self._folder, ignore_errors=True)

    def wait(self, seconds: float) -> None:
        """Wait for the given time, or until the process has ended."""
        self.wait_until(lambda: False, seconds)

    def wait_until(self, condition: Callable[[], bool], seconds: float = float("inf")) -> bool:
        deadline = time.monotonic() + seconds
        while not condition() and process.exists(self._pid) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return condition()

    def _has(self, name: str) -> bool:
        return (self._folder / name).exists()

    def _error(self, cause: str) -> PyArrayError:
        return PyArrayError(f"Cannot attach to {self._pid}: {cause}.")
