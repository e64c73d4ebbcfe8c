"""Watching a program that has no step function, at a bounded cost.

Samples and line tracing each spend from an allowance that refills with time. A short script is
watched closely, and a long one now and then.
"""

import _thread
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Self

import mlx.core as mx

from pyarray._inspection import storage
from pyarray._inspection.holding import Hurry
from pyarray._inspection.survey import Surveyor
from pyarray._inspection.tracer import Tracer
from pyarray._lifetime import registry, threads
from pyarray._lifetime.array import Array
from pyarray._lifetime.errors import BadValueError
from pyarray._lifetime.frames import stack

from .history import LEAST_BYTES
from .recording import Samples, Writer
from .report import LeakReport
from .rules import diagnose

_TICK = 0.01
_NUDGE = signal.SIGURG
_SAMPLING_SHARE, _SAMPLING_RESERVE = 0.05, 0.25
_TRACING_SHARE, _TRACING_RESERVE = 0.03, 0.12
_DULL_LINES = 100

_active: list["Recorder"] = []


class _Allowance:
    def __init__(self, share: float, reserve: float) -> None:
        self.share, self.reserve = share, reserve
        self._left, self._at = reserve, time.perf_counter()

    def left(self, spend: float = 0.0) -> float:
        now = time.perf_counter()
        self._left = min(self.reserve, self._left + (now - self._at) * self.share) - spend
        self._at = now
        return self._left


class Recorder:
    """What `record()` returns."""

    report: LeakReport
    """The findings, once the `with` block has ended."""

    def __init__(self, path: storage.FilePath | None, ignore: list[str]) -> None:
        self.errand: Callable[[], None] | None = None
        """Run once on the recorder's own thread, soon after it is set."""
        self._path, self._ignore = path, ignore

    def __enter__(self) -> Self:
        if _active:
            raise BadValueError("This process is already being recorded. Record it only once.")
        self._writer = Writer(self._path) if self._path is not None else None
        self._samples = Samples()
        self._sampling = _Allowance(_SAMPLING_SHARE, _SAMPLING_RESERVE)
        self._tracing = _Allowance(_TRACING_SHARE, _TRACING_RESERVE)
        self._tracer = Tracer(self._traced)
        self._hurry = Hurry()
        self._surveyor = Surveyor(self._tracer, self._hurry)
        self._busy = _thread.allocate_lock()
        self._start = time.perf_counter()
        self._latest = self._paused = self._began = 0.0
        self._fewest = self._most = _count()
        self._steps = self._unanswered = self._births = self._next_births = 0
        self._base = self._high = self._active = mx.get_active_memory()
        self._pool = self._high_pool = self._active + mx.get_cache_memory()
        self._worked = self._released = False
        on_main = threading.current_thread() is threading.main_thread()
        if on_main and signal.getsignal(_NUDGE) == signal.SIG_DFL:
            signal.signal(_NUDGE, self._nudged)
        self._sample()
        _active.append(self)
        os.register_at_fork(after_in_child=_forget)
        threads.start_observer(self._tick)
        self._tracer.resume()
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self in _active:
            with self._busy:
                self._stop()
                self._notice()
                self._surveyor.hurry = None
                mx.synchronize()
                self._sample()
            if self._writer:
                self._writer.close()
        self.report = diagnose(self._samples, stepped=False, ignore=self._ignore)

    def _stop(self) -> None:
        _active.remove(self)
        self._tracer.hooks.close()
        self._tracer.newborn()
        with registry.lock:
            if signal.getsignal(_NUDGE) == self._nudged:
                signal.signal(_NUDGE, signal.SIG_DFL)

    def mark(self, label: str) -> None:
        self._steps += 1
        if self._writer:
            self._writer.write({"mark": label, "seconds": self._seconds()}, optional=True)
        self._pulse(marked=True)

    def _seconds(self) -> float:
        """The time since the start, less what watching took."""
        now = time.perf_counter()
        self._start = min(self._start, now - self._latest)  # Threads can count one pause twice.
        self._latest = now - self._start
        return round(self._latest, 6)

    def _tick(self) -> None:
        """Ask the main thread for a pulse, since only it can safely read its pending graphs."""
        while self in _active:
            time.sleep(_TICK)
            errand, self.errand = self.errand, None
            if errand:
                errand()
            with registry.lock:
                if self in _active and signal.getsignal(_NUDGE) == self._nudged:
                    _thread.interrupt_main(_NUDGE)
            self._unanswered += 1
            if self._unanswered > 20:  # It is waiting, or deep in one call.
                self._resume(None)

    def _nudged(self, signum: int, frame: FrameType | None) -> None:
        self._unanswered = 0
        self._resume(frame)

    def _resume(self, frame: FrameType | None) -> None:
        tracer = self._tracer
        if self not in _active or any(f.f_code is _TRACER_EVENT for f in stack(frame)):
            return
        if imports := [
            f for f in stack(frame) if f.f_code.co_filename.startswith("<frozen importlib")
        ]:
            self._wait_for(imports[-1])
            return
        if not tracer.hooks.on:
            tracer.newborn()
        if not tracer.hooks.on or threading.active_count() > 1:  # Otherwise its events do this.
            self._pulse()
        left, rested = self._tracing.left(), time.perf_counter() - self._paused > 5 * _TICK
        if left > _TRACING_RESERVE / 2 or (left > 0 and (rested or tracer.hooks.on)):
            tracer.resume()
        elif left <= 0 and not tracer.compiling:
            tracer.hooks.pause()

    def _wait_for(self, importing: FrameType) -> None:
        """Tracing an import would use up the allowance before any work began."""
        self._tracer.hooks.pause()
        self._tracing = _Allowance(_TRACING_SHARE, _TRACING_RESERVE)
        if importing.f_trace is None:
            # This dies with the frame, which is how tracing resumes at the very next line.
            importing.f_trace = lambda *_: None
            weakref.finalize(importing.f_trace, self._imported).atexit = False

    def _imported(self) -> None:
        if self in _active:
            self._tracer.resume()

    def _traced(self) -> None:
        spent, self._tracer.seconds = self._tracer.seconds, 0.0
        self._start += spent
        # The hooks themselves cost about half as much again.
        left = self._tracing.left(1.5 * spent)
        # Half of the allowance is kept for lines that are new, such as those that start a request.
        dull = left < _TRACING_RESERVE / 2 and self._tracer.repeats > _DULL_LINES
        if (left < 0 or dull) and not self._tracer.compiling:
            self._tracer.hooks.pause()
            self._paused = time.perf_counter()
        self._pulse()

    def _notice(self) -> None:
        active, births = mx.get_active_memory(), self._tracer.births
        pool = active + mx.get_cache_memory()
        made = active > self._active or births > self._births
        self._worked |= made or pool > self._pool
        self._released = active < self._active or (self._released and not made)
        self._active, self._pool, self._births = active, pool, births

    def _pulse(self, marked: bool = False) -> None:
        if self._busy.acquire(blocking=False):
            try:
                self._notice()
                if self._is_due(marked) and self in _active:
                    self._sample()
            finally:
                self._busy.release()

    def _is_due(self, marked: bool) -> bool:
        last, left = self._samples[-1], self._sampling.left()
        now = self._seconds()
        waited, change = now - last.seconds, self._active - last.totals.active_bytes
        grown = max(self._pool - self._high_pool, self._active - self._high)
        if grown > max(
            64 << 20, self._high_pool / 2
        ):  # It may be killed before any allowance is back.
            return True
        # Gaps widen with time, so that a long run's recording grows only slowly.
        if waited < now / 2000 - _TICK:
            return False
        # A new high is what a leak looks like, and comes ever more rarely: it may run up a debt.
        rested = waited > (now - (self._began or now)) / 8
        some_bytes = max(
            LEAST_BYTES, self._high / 100 if rested else (self._high_pool - self._base) / 8
        )
        some_arrays = 32 if rested else 32 + (self._most - self._fewest) / 3
        if grown > some_bytes or _count() > self._most + some_arrays:
            return left > -_SAMPLING_RESERVE
        if self._active < 0.7 * last.totals.active_bytes - LEAST_BYTES:
            return left > 0
        if self._births >= self._next_births and rested:
            return left > 0 and self._worked
        routine = marked or max(grown, change) > LEAST_BYTES or waited > max(_TICK, now / 200)
        return routine and self._worked and left > _SAMPLING_RESERVE / 2

    def _sample(self) -> None:
        start, seconds = time.perf_counter(), self._seconds()
        sample = self._surveyor.survey().sample
        sample.seconds, sample.step = seconds, self._steps
        sample.worked, sample.released = self._worked, self._released
        self._samples.add(sample)
        if self._writer:
            self._writer.write({"sample": sample})
        self._tracer.newborn()
        self._births = self._tracer.births
        if self._births and not self._began:
            self._began = seconds
        self._worked = False
        self._high, self._high_pool = (
            max(self._high, self._active),
            max(self._high_pool, self._pool),
        )
        self._most = max(self._most, _count())
        self._next_births = int(self._births * 1.4) + 2
        self._unanswered = 0
        spent = time.perf_counter() - start
        self._start += spent
        self._sampling.left(spent - self._hurry.seconds)  # Whole walks have a limit of their own.
        self._hurry.seconds = 0.0


def _count() -> int:
    """About how many arrays there are, plus a constant: each refers to its class."""
    return sys.getrefcount(mx.array) + sys.getrefcount(Array)


def _forget() -> None:
    """A forked child must not write to its parent's recording."""
    while _active:
        _active.pop()._tracer.hooks.close()


_TRACER_EVENT = Tracer._event.__code__


def record(path: storage.FilePath | None = None, *, ignore: str | Iterable[str] = ()) -> Recorder:
    """A `with` block whose memory is sampled, and appended to `path` as it goes.

    Afterwards `.report` has the findings, less the kinds and holder paths in `ignore`.
    """
    return Recorder(path, [ignore] if isinstance(ignore, str) else list(ignore))


def mark(label: str = "") -> None:
    """Mark the end of a step in the recording. Does nothing if there is none."""
    for recorder in _active:
        recorder.mark(str(label)[:200])
