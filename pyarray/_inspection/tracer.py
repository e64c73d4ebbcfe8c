"""Which line made each array, and how often compiled functions are traced.

MLX recycles its Python objects, so allocation tracers name the wrong line. This looks instead at
what has joined the collector's youngest generation since the line before.
"""

import gc
import linecache
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, takewhile
from operator import is_not
from types import CodeType, FrameType
from typing import NamedTuple

import mlx.core as mx

from pyarray._arrays.array import Array
from pyarray._arrays.placeholder import in_transform
from pyarray._base.sources import cite, is_plumbing, is_users
from pyarray._base.weak import Table
from pyarray._cpython import heap
from pyarray._cpython.frames import stack
from pyarray._cpython.hooks import Hooks
from pyarray._holders import threads

Line = tuple[str, int]

_FAMILIAR = 8


class _Birth(NamedTuple):
    order: int
    line: Line
    users_line: Line | None


class Tracer:
    """`pulse` is called after each event. `seconds` adds up the time that events took."""

    def __init__(self, pulse: Callable[[], None]) -> None:
        self.births = 0
        self.seconds = 0.0
        self.repeats = 0
        """How many lines in a row have been familiar ones."""
        self.bodies: set[CodeType] = set()
        self.traces = Counter[CodeType]()
        self.compiling: int | None = None
        """The id of the frame of a compiled body, while it runs inside a transform."""
        self._pulse = pulse
        self._sites = Table[_Birth]()
        self._lines: dict[int, int] = {}
        self._executed = Counter[Line]()
        self._traced: CodeType | None = None
        self._thread = 0
        self._mark: list[None] = []
        in_transform()  # Its first call allocates.
        self.hooks = Hooks(self._event)
        # Before 3.12, a thread that is already running cannot be traced.
        running = threads.using_mlx() if sys.version_info < (3, 12) else {}
        self._untraced = [thread for thread in threading.enumerate() if thread.name in running]
        self._clocks: list[int | None] = []

    def resume(self) -> None:
        if not self.hooks.on:
            self.newborn()
            self._lines.clear()
            bodies = [frame for frame in stack(sys._getframe(1)) if frame.f_code in self.bodies]
            self.compiling = id(bodies[-1]) if bodies and in_transform() else None
            self._traced, self.repeats = None, 0
        self.hooks.resume()

    def newborn(self) -> list[mx.array]:
        """The arrays made since the last call that are still alive and young."""
        if threading.active_count() > 1:
            arrays = heap.born_after(self._mark, mx.array, Array)
        else:  # The same, and quicker.
            young = reversed(gc.get_objects(0))
            new = takewhile(partial(is_not, self._mark), young)
            arrays = [obj for obj in new if type(obj) is mx.array or type(obj) is Array]
        self._mark = []
        self.births += len(arrays)
        return arrays

    def _event(self, frame: FrameType, leaving: bool) -> None:
        key, code = id(frame), frame.f_code
        if self.compiling and not (leaving and key == self.compiling):
            self.seconds += 1e-6  # Arrays made in a trace hold nothing, so only its end matters.
            return
        start = time.perf_counter()
        last = self._lines.pop(key, None)
        thread, clocks = threading.get_ident(), list(map(threads.cpu_time, self._untraced))
        # What another thread made in between would get this thread's line.
        if (arrays := self.newborn()) and (thread, clocks) == (self._thread, self._clocks):
            self._note_births(arrays, frame, last)
        self._thread, self._clocks = thread, clocks
        del arrays

        # Under `grad`, a compiled body runs on every call and nothing is cached. So a run counts
        # as a trace only if it began inside a transform and leaves every transform behind.
        if self._traced and not in_transform():
            self.traces[self._traced] += 1
            self.births += 1
        self._traced, self.compiling = code if self.compiling else None, None
        if not leaving:
            if code in self.bodies and in_transform():
                self.compiling = key
            self._lines[key] = frame.f_lineno
            self._executed[line := (code.co_filename, frame.f_lineno)] += 1
            self.repeats = self.repeats + 1 if self._executed[line] > _FAMILIAR else 0
        self.seconds += time.perf_counter() - start
        self._pulse()

    def _note_births(self, arrays: list[mx.array], frame: FrameType, last: int | None) -> None:
        # At a frame's first line, the arrays are from its caller's line.
        lines = chain(
            [(frame.f_code.co_filename, last)] if last else [],
            ((f.f_code.co_filename, f.f_lineno) for f in stack(frame.f_back)),
        )
        line = next((line for line in lines if not is_plumbing(line[0])), None)
        if line:
            users = None if is_users(line[0]) else next((n for n in lines if is_users(n[0])), None)
            birth = _Birth(self.births, line, users)
            for array in arrays:
                self._sites.set(array, birth)

    def site_of(self, arrays: Iterable[mx.array]) -> str | None:
        """Where the newest of the arrays was made."""
        if birth := max(filter(None, map(self._sites.get, arrays)), key=_order, default=None):
            caller = f", called from {cite(*birth.users_line)}" if birth.users_line else ""
            return cite(*birth.line) + caller
        return None

    def update_of(self, arrays: Iterable[mx.array], variable: str, since: int) -> str | None:
        """For arrays older than `since` births, a line that ran and updates `variable` in place."""
        is_new = any(birth.order > since for birth in filter(None, map(self._sites.get, arrays)))
        if not is_new and (name := re.search(r"\w+$", variable)):
            update = re.compile(rf"\b{name[0]}\b['\"]?(\]?\s*[-+*/@|&]=|\[.*\]\s*[-+*/]?=[^=])")
            for line in sorted(self._executed.copy()):
                if is_users(line[0]) and update.search(linecache.getline(*line)):
                    return cite(*line)
        return None


def _order(birth: _Birth) -> int:
    return birth.order
