"""Watching a program that has no step function."""

import _thread
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, Self

import mlx.core as mx

from pyarray._base import events, ranks
from pyarray._cpython import nudges
from pyarray._cpython.frames import stack
from pyarray._cpython.locking import lock
from pyarray._holders import threads
from pyarray._inspection import storage
from pyarray._inspection.finder import Hurry
from pyarray._inspection.sample import Sample
from pyarray._inspection.survey import Surveyor
from pyarray._inspection.tracer import Tracer
from pyarray._lifetime.sweep import SweepResult

from .journal import Samples, Writer
from .pacing import TICK, Allowance, Clock, Pacer
from .report import LeakReport
from .rules import diagnose
from .timeline import Mark, Point, Span, Timeline

_TRACING = 0.03, 0.12
_DULL_LINES = 100

_active: list["Recorder"] = []


class Recorder:
    """What `record()` returns."""

    report: LeakReport
    """The findings, once the `with` block has ended."""

    def __init__(self, path: storage.FilePath | None, ignore: list[str]) -> None:
        self.errand: Callable[[], None] | None = None
        """Run once on the recorder's own thread, soon after it is set."""
        self._path, self._ignore = path, ignore

    def __enter__(self) -> Self:
        self._writer = Writer(self._path) if self._path is not None else None
        self._samples, self._pacer, self._hurry = Samples[Sample](), Pacer(), Hurry()
        self._timeline = Timeline()
        self._tracer, self._tracing = Tracer(self._traced), Allowance(*_TRACING)
        self._surveyor = Surveyor(self._tracer, self._hurry)
        self._busy = _thread.allocate_lock()
        self._failure: str | None = None
        self._steps, self._unanswered = 0, 0.0
        self._clock, self._paused = Clock(), 0.0
        self._sample()
        nudges.listen(self._nudged)
        _forget_after_fork()
        _active.append(self)
        events.observers.append(self._observe)
        threads.start_observer(self._tick)
        self._tracer.resume()
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self in _active:
            start = time.perf_counter()
            with self._busy:
                with lock:
                    _active.remove(self)
                    events.observers.remove(self._observe)
                nudges.stop(self._nudged)
                self._tracer.hooks.close()
                self._clock.skip(time.perf_counter() - start)  # It would read as a plateau.
                mx.synchronize()
                self._pacer.notice(self._tracer.births, self._tracer.traces.total())
                self._surveyor.hurry = None
                self._sample()
                self._tracer.close()
            if self._writer:
                self._writer.close()
        self.report = diagnose(self._samples, self._timeline, self._ignore)
        self.report.rank = ranks.rank()
        if self._failure:
            self.report.notes.append(f"Some samples are missing. The last failure: {self._failure}")

    def _mark(self, label: str) -> None:
        self._steps += 1
        self._note(Mark(self._clock.read(), label))
        self._pulse(marked=True)

    def _observe(self, kind: str, name: str | None) -> events.Ending:
        start, task = self._clock.read(), _current_task()
        thread = threading.current_thread().name + (f" {task.get_name()}" if task else "")

        def end(result: SweepResult, facts: object) -> None:
            if self in _active:
                duration = round(self._clock.read() - start, 6)
                self._note(
                    Span(start, (name or kind)[:200], duration, result.released_bytes, thread)
                )

        return end

    def _note(self, entry: Mark | Span) -> None:
        with lock:
            self._timeline.add(entry)
            if self._writer:
                self._writer.write(entry, optional=True)

    def _tick(self) -> None:
        """Ask the main thread for a pulse, since only it can safely read its pending graphs."""
        while self in _active:
            # A short script's whole loop can fit between two ordinary ticks.
            time.sleep(pause := TICK / 5 if self._clock.is_young else TICK)
            self._clock.beat()
            errand, self.errand = self.errand, None
            if errand:
                errand()
            nudges.nudge()
            self._unanswered += pause
            if self._unanswered > 20 * TICK:  # It is waiting, or deep in one call.
                self._resume([])

    def _nudged(self, frame: FrameType | None) -> None:
        self._unanswered = 0
        self._resume(list(stack(frame)))

    def _resume(self, frames: list[FrameType]) -> None:
        tracer = self._tracer
        if self not in _active or any(f.f_code is Tracer._event.__code__ for f in frames):
            return
        if imports := [f for f in frames if f.f_code.co_filename.startswith("<frozen importlib")]:
            self._wait_for(imports[-1])
            return
        if not tracer.hooks.on or threading.active_count() > 1:  # Otherwise its events do this.
            self._pulse()
        left, rested = self._tracing.left(), time.perf_counter() - self._paused > 5 * TICK
        if left > self._tracing.reserve / 2 or (left > 0 and (rested or tracer.hooks.on)):
            tracer.resume()
        elif left <= 0 and not tracer.compiling:
            tracer.hooks.pause()

    def _wait_for(self, importing: FrameType) -> None:
        """Tracing an import would use up the allowance before any work began."""
        self._tracer.hooks.pause()
        self._tracing = Allowance(*_TRACING)
        if importing.f_trace is None:
            # This dies with the frame, which is how tracing resumes at the very next line.
            importing.f_trace = lambda *_: None
            weakref.finalize(importing.f_trace, self._imported).atexit = False

    def _imported(self) -> None:
        if self in _active:
            self._pacer.imported()
            self._tracer.resume()

    def _traced(self) -> None:
        spent, self._tracer.seconds = self._tracer.seconds, 0.0
        self._clock.skip(spent)
        # The hooks themselves cost half as much again.
        left = self._tracing.left(1.5 * self._clock.cost(spent))
        # Half of the allowance is kept for lines that are new, such as those that start a request.
        dull = left < self._tracing.reserve / 2 and self._tracer.repeats > _DULL_LINES
        if (left < 0 or dull) and not self._tracer.compiling:
            self._tracer.hooks.pause()
            self._paused = time.perf_counter()
        self._pulse()

    def _pulse(self, marked: bool = False) -> None:
        if self._busy.acquire(blocking=False):
            try:
                self._pacer.notice(self._tracer.births, self._tracer.traces.total())
                if self._pacer.is_due(self._clock.read(), marked) and self in _active:
                    self._sample()
            finally:
                self._busy.release()

    def _sample(self) -> None:
        start, seconds, cpu = time.perf_counter(), self._clock.read(), time.process_time()
        try:
            sample = self._surveyor.survey().sample
        except (RuntimeError, MemoryError) as error:
            # This runs in the middle of the user's code, which may be short of stack or memory.
            if not self._samples:
                raise
            self._failure = repr(error)
        else:
            sample.seconds, sample.step = seconds, self._steps
            sample.worked, sample.released = self._pacer.worked, self._pacer.released
            self._samples.add(sample)
            self._timeline.add(Point(seconds, sample.totals))
            if self._writer:
                self._writer.write({"sample": sample})
        spent, self._unanswered = time.perf_counter() - start, 0
        self._clock.skip(spent)
        # Walks of the whole heap have a limit of their own, and waiting for a core is no cost.
        cost = min(spent - self._hurry.seconds, time.process_time() - cpu)
        self._pacer.sampled(seconds, cost, self._tracer.births)
        self._hurry.seconds = 0.0


def _current_task() -> Any:
    asyncio = sys.modules.get("asyncio")
    return asyncio.current_task() if asyncio and asyncio._get_running_loop() else None


@functools.cache
def _forget_after_fork() -> None:
    """A forked child must not write to its parent's recording."""

    def forget() -> None:
        while _active:
            _active.pop()._tracer.close()

    os.register_at_fork(after_in_child=forget)


def record(path: storage.FilePath | None = None, *, ignore: str | Iterable[str] = ()) -> Recorder:
    """A `with` block whose memory is sampled, and appended to `path` as it goes.

    Afterwards `.report` has the findings, less the kinds and holder paths in `ignore`.
    """
    return Recorder(path, [ignore] if isinstance(ignore, str) else list(ignore))


def mark(label: str = "") -> None:
    """Mark the end of a step in the recording. Does nothing if there is none."""
    for recorder in _active:
        recorder._mark(str(label)[:200])
