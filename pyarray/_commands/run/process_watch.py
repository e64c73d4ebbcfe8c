"""Watching a process that has not imported MLX yet, and may never.

Nothing of MLX or NumPy is touched before the program does so: its environment variables would come
too late, and a GPU would be in use before a `fork`. So the probe is armed when the program imports
`mlx.core`, and the recording and the budget begin at its first array.
"""

import _thread
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pyarray._base import imports, privacy
from pyarray._config.config import Config
from pyarray._probe.extension import compiled
from pyarray._records.writer import Writer

if TYPE_CHECKING:
    from pyarray._recording.run_driver import RunDriver

_PROBE = "pyarray._probe.probe"
_new_lock = _thread.allocate_lock  # Before gevent can replace it.


@dataclass
class Budget:
    size: int | dict[str, Any]
    """The budget in bytes, or the settings that give it once MLX can be asked about the device."""
    strict: bool
    fit: bool
    chunk: bool
    offload: bool
    soft: bool

    @property
    def bytes(self) -> int:
        return self.size if isinstance(self.size, int) else Config(**self.size).budget_bytes


def no_notes() -> list[str]:
    return []


class Watch:
    def __init__(self, budget: Budget | None, ignore: list[str], *, redact: bool) -> None:
        self.driver: RunDriver | None = None
        if redact:
            privacy.redact()
        self._budget, self._ignore = budget, ignore
        self._open_writer: Callable[[], Writer | None] | None = None
        self._beginning, self._is_armed, self._guarding = _new_lock(), False, ExitStack()
        os.register_at_fork(after_in_child=self._forget_recording)
        # In two steps, since it may be the probe's own import that brings in MLX.
        imports.after_import(_PROBE, self._arm)
        imports.after_import("mlx.core", _import_probe)

    def record(
        self, open_writer: Callable[[], Writer | None], notes: Callable[[], list[str]] = no_notes
    ) -> None:
        """Record this process. If opening the file fails, it goes unrecorded."""
        self._open_writer, self._notes = open_writer, notes
        if self._is_armed:
            self._arm()

    def _forget_recording(self) -> None:
        """Drop the parent's recording in a forked child, which keeps only the budget."""
        self.driver, self._open_writer, self._beginning = None, None, _new_lock()

    def _arm(self) -> None:
        sys.modules[_PROBE].make_ready()
        compiled.watch(self, recording=True, callback=self._on_first_use)
        self._is_armed = True

    def _on_first_use(self, evaluated: bool) -> int:
        self.begin()
        return 0  # So that the recorder and the guard are called next.

    def begin(self) -> None:
        """Begin the recording and the budget. This imports MLX if the program has not."""
        with self._beginning, imports.apart():
            importlib.import_module("mlx.core")
            if self._open_writer and not self.driver:
                self._begin_recording(self._open_writer)
            if self._budget:
                self._begin_guarding(self._budget)
            compiled.unwatch(self)

    def _begin_recording(self, open_writer: Callable[[], Writer | None]) -> None:
        from pyarray._recording.run_driver import RunDriver

        try:
            self.driver = RunDriver(open_writer(), self._ignore, self._notes, from_first_array=True)
        except OSError:
            self._open_writer = None

    def _begin_guarding(self, budget: Budget) -> None:
        from pyarray._budget.guard import Guard

        options = {name: value for name, value in vars(budget).items() if name != "size"}
        guard = Guard(budget.bytes, on_pressure=None, **options)
        self._guarding.enter_context(guard)
        self._budget = None

    @contextmanager
    def budgeted(self) -> Iterator[None]:
        """Hold the budget until the end of this `with` block."""
        with self._guarding:
            try:
                yield
            finally:
                self._budget = None

    def is_free(self) -> bool:
        """Whether a report can be made now, by a signal's handler."""
        if self._beginning.locked() or ("mlx.core" in sys.modules and not self._is_armed):
            return False
        return not self.driver or self.driver.is_free()

    def end_recording(self) -> None:
        if self.driver:
            with imports.apart():
                self.driver.finish()


def _import_probe() -> None:
    with imports.apart():
        importlib.import_module(_PROBE)
