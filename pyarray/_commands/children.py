"""Watching the Pythons that a program starts. Each records itself, and the parent reports."""

import atexit
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pyarray._base.errors import BadFileError
from pyarray._budget.guard import budget
from pyarray._cpython import endings
from pyarray._diagnosis import journal
from pyarray._diagnosis.recorder import record
from pyarray._diagnosis.report import LeakReport
from pyarray._native import probe

from .inputs import read_recording

_VARIABLE = "_PYARRAY_CHILDREN"


@dataclass
class Children:
    folder: str
    """It has an empty file for each child that has used MLX, named by its process id."""
    output: str
    budget_bytes: int | None
    strict: bool

    @classmethod
    def begin(cls, output: str | None, budget_bytes: int | None, strict: bool) -> "Children":
        folder = tempfile.mkdtemp(prefix="pyarray-")
        children = cls(folder, os.path.abspath(output or f"{folder}/run"), budget_bytes, strict)
        os.environ[_VARIABLE] = json.dumps(asdict(children))
        folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        return children

    def watch_forks(self) -> None:
        """Call this after `endings.arrange`, whose own hook must run first in a child."""
        os.register_at_fork(after_in_child=self._wait_for_mlx)

    def reports(self, ignore: list[str]) -> Iterator[LeakReport]:
        for pid in sorted(int(path.stem) for path in Path(self.folder).glob("*.pid")):
            with suppress(OSError, BadFileError):  # It was killed as it began.
                report = read_recording(journal.for_this_rank(self._recording(pid)), ignore)
                yield replace(report, child=pid)

    def end(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _recording(self, pid: int) -> Path:
        return Path(self.output).with_stem(f"{Path(self.output).stem}.child{pid}")

    def _wait_for_mlx(self) -> None:
        """Most children never use MLX, and get no recording."""
        recorder, first = record(self._recording(os.getpid())), threading.Lock()
        begun: list[bool] = []

        def begin(evaluated: bool) -> int:
            if first.acquire(blocking=False):
                with suppress(OSError):  # The parent has ended.
                    Path(self.folder, f"{os.getpid()}.pid").touch()
                    recorder.__enter__()
                    begun.append(True)
                probe.unwatch(_VARIABLE)
            return 0

        probe.watch(_VARIABLE, True, begin)
        endings.arrange(
            lambda: recorder.__exit__() if begun else None, lambda: not begun or recorder._is_free()
        )


def watch_spawned() -> None:
    if _VARIABLE not in os.environ:
        return
    children = Children(**json.loads(os.environ[_VARIABLE]))
    probe.make_ready()
    if children.budget_bytes:
        budget(children.budget_bytes, strict=children.strict).__enter__()
    children._wait_for_mlx()
    children.watch_forks()
    atexit.register(endings.speak)


def note_pythons() -> list[object]:
    """A list that gets an entry when the program starts a Python through `subprocess`."""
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
