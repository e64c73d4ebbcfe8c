"""Watching the Pythons that a program starts. Each records itself, and the parent reports."""

import atexit
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyarray._base.errors import BadFileError
from pyarray._cpython import final_report
from pyarray._records.writer import Writer, for_this_rank

from .process_watch import Budget, Watch

if TYPE_CHECKING:
    from pyarray._diagnosis.report import LeakReport

_VARIABLE = "_PYARRAY_CHILDREN"


@dataclass
class Children:
    folder: str
    """A folder with an empty file for each child that has used MLX, named by its process id."""
    output: str
    redact: bool

    @classmethod
    def begin(cls, output: str | None, budget: Budget | None, *, redact: bool) -> "Children":
        folder = tempfile.mkdtemp(prefix="pyarray-")
        children = cls(folder, os.path.abspath(output or f"{folder}/run"), redact)
        os.environ[_VARIABLE] = json.dumps([asdict(children), budget and asdict(budget)])
        folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        return children

    def watch_forks(self, watch: Watch) -> None:
        """Have each forked child record itself.

        Call this after `final_report.arrange`, whose own hook must run first in a child.
        """
        os.register_at_fork(after_in_child=functools.partial(self._record_this_child, watch))

    def reports(self, ignore: list[str], *, running: bool) -> Iterator["LeakReport"]:
        from pyarray._commands.inputs import unfinished
        from pyarray._diagnosis.judge import judge

        for pid in sorted(int(path.stem) for path in Path(self.folder).glob("*.pid")):
            with suppress(OSError, BadFileError):  # It was killed as it began.
                recording = unfinished(for_this_rank(self._recording(pid)))
                yield replace(judge(replace(recording, running=running), ignore), child=pid)

    def end(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _recording(self, pid: int) -> Path:
        return Path(self.output).with_stem(f"{Path(self.output).stem}.child{pid}")

    def _record_this_child(self, watch: Watch) -> None:
        """Record this child from its first array on.

        Most children never use MLX, and get no file.
        """
        watch.record(self._open_writer)
        final_report.arrange(watch.end_recording, watch.is_free)

    def _open_writer(self) -> Writer:
        """Open this child's recording. That fails once the parent has ended."""
        Path(self.folder, f"{os.getpid()}.pid").touch()
        return Writer(self._recording(os.getpid()))


def watch_spawned() -> None:
    if _VARIABLE not in os.environ:
        return
    fields, budget = json.loads(os.environ[_VARIABLE])
    children = Children(**fields)
    watch = Watch(budget and Budget(**budget), [], redact=children.redact)
    children._record_this_child(watch)
    children.watch_forks(watch)
    atexit.register(final_report.run_final_report)


def note_pythons() -> list[object]:
    """Return a list that gets an entry when the program starts a Python through `subprocess`."""
    started: list[object] = []
    original = subprocess.Popen.__init__

    @functools.wraps(original)
    def start(process: Any, *args: Any, **options: Any) -> None:
        original(process, *args, **options)
        if not started and _is_python(process.args):
            started.append(process.args)

    subprocess.Popen.__init__ = start  # type: ignore[assignment]
    return started


def _is_python(command: Any) -> bool:
    words = command if isinstance(command, list | tuple) else [command]
    first = os.fsdecode(words[0]) if isinstance(words[0], str | bytes | os.PathLike) else ""
    program = Path(next(iter(first.split()), ""))
    return first == sys.executable or program.name.startswith("python") or program.suffix == ".py"
