"""Which line made each array, and how often compiled functions are traced."""

import linecache
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable
from types import CodeType, FrameType

import mlx.core as mx

from pyarray._arrays.placeholder import in_transform
from pyarray._base.sources import cite, is_plumbing, is_users
from pyarray._cpython.frames import stack
from pyarray._cpython.hooks import Hooks
from pyarray._native import probe

Line = tuple[str, int]

_FAMILIAR = 8


class Tracer:
    """`pulse` is called after each event. `seconds` adds up the time that events took."""

    def __init__(self, pulse: Callable[[], None]) -> None:
        self.unseen = probe.births()
        """Births that are not the program's."""
        self.seconds = 0.0
        self.repeats = 0
        """How many lines in a row have been familiar ones."""
        self.bodies: set[CodeType] = set()
        self.traces = Counter[CodeType]()
        self.compiling: int | None = None
        """The id of the frame of a compiled body, while it runs inside a transform."""
        self._pulse = pulse
        self._executed = Counter[Line]()
        self._traced: CodeType | None = None
        in_transform()  # Its first call allocates.
        self.hooks = Hooks(self._event)
        probe.make_ready()
        probe.watch(self, True, None)

    @property
    def births(self) -> int:
        return probe.births() - self.unseen

    def close(self) -> None:
        self.hooks.close()
        probe.unwatch(self)

    def resume(self) -> None:
        if not self.hooks.on:
            bodies = [frame for frame in stack(sys._getframe(1)) if frame.f_code in self.bodies]
            self.compiling = id(bodies[-1]) if bodies and in_transform() else None
            self._traced, self.repeats = None, 0
        self.hooks.resume()

    def _event(self, frame: FrameType, leaving: bool) -> None:
        key, code = id(frame), frame.f_code
        if self.compiling and not (leaving and key == self.compiling):
            self.seconds += 1e-6  # Arrays made in a trace hold nothing, so only its end matters.
            return
        start = time.perf_counter()
        # Under `grad`, a compiled body runs on every call and nothing is cached. So a run counts
        # as a trace only if it began inside a transform and leaves every transform behind.
        if self._traced and not in_transform():
            self.traces[self._traced] += 1
            self.unseen -= 1
        self._traced, self.compiling = code if self.compiling else None, None
        if not leaving:
            if code in self.bodies and in_transform():
                self.compiling = key
            self._executed[line := (code.co_filename, frame.f_lineno)] += 1
            self.repeats = self.repeats + 1 if self._executed[line] > _FAMILIAR else 0
        self.seconds += time.perf_counter() - start
        self._pulse()

    def site_of(self, arrays: Iterable[mx.array]) -> str | None:
        """Where the newest of the arrays was made."""
        newest = max(arrays, key=probe.order, default=None)
        birth = None if newest is None else probe.birth(newest)
        calls = [(code.co_filename, line) for code, line in birth[3]] if birth else []
        line = next((call for call in calls if not is_plumbing(call[0])), None)
        users = next((call for call in calls if is_users(call[0])), line)
        if not line or not users:
            return None
        return cite(*line) if users == line else f"{cite(*line)}, called from {cite(*users)}"

    def update_of(self, arrays: Iterable[mx.array], variable: str, since: int) -> str | None:
        """For arrays older than `since` births, a line that ran and updates `variable` in place."""
        is_new = any(probe.order(array) > since for array in arrays)
        if not is_new and (name := re.search(r"\w+$", variable)):
            update = re.compile(rf"\b{name[0]}\b['\"]?(\]?\s*[-+*/@|&]=|\[.*\]\s*[-+*/]?=[^=])")
            for line in sorted(self._executed.copy()):
                if is_users(line[0]) and update.search(linecache.getline(*line)):
                    return cite(*line)
        return None
