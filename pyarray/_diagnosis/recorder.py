"""Watching a program that has no step function."""

import _thread
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from typing import Any, Self

from pyarray._base import events, forks, ranks
from pyarray._base.errors import PyArrayError
from pyarray._cpython.locking import lock
from pyarray._inspection import sites, storage
from pyarray._inspection.sample import Occasion, Sample
from pyarray._inspection.search import Hurry
from pyarray._inspection.stacks import Calls, Stacks
from pyarray._inspection.survey import Surveyor, dates
from pyarray._lifetime.sweep import SweepResult
from pyarray._native import probe
from pyarray._peaks.records import Peak
from pyarray._peaks.watch import PeakWatch

from .journal import Samples
from .report import LeakReport
from .schedule import Schedule
from .timeline import Mark, Point, Span, Timeline
from .verdict import diagnose
from .writer import Writer

# A look that cannot be taken now is tried again after this many ticks.
_LATER = 256
# Which lines ask for buffers is noted only while MLX's pool has grown by this since the last look.
_POOL_GROWTH = 256 << 10

UNWATCHED_CHILDREN = (
    "The program started child processes, which were not watched. `pyarray run --children` "
    "watches them."
)

_active: list["Recorder"] = []


class Recorder:
    """What `record()` returns."""

    report: LeakReport
    """The findings, once the `with` block has ended."""

    def __init__(self, open_writer: Callable[[], Writer | None], ignore: list[str]) -> None:
        self._open_writer, self._ignore = open_writer, ignore

    def __enter__(self) -> Self:
        return self._begin(forks.started(), None)

    def _begin(self, children: object, hurry: Hurry | None) -> Self:
        """`children` is from `forks.started`. A `hurry` will do if the probe knows every array."""
        probe.make_ready()
        _forget_in_forks()
        self._stacks, self._written_calls = Stacks(), 0
        self._peaks, self._explanations = PeakWatch(self._stacks), 0
        self._written_peak: Peak | None = None
        self._writer = self._open_writer()
        self._samples, self._timeline = Samples[Sample](), Timeline()
        self._surveyor, self._schedule = Surveyor(hurry, self._stacks), Schedule()
        self._busy = _thread.allocate_lock()
        self._births: list[tuple[int, Calls]] = []
        self._steps, self._failed, self._children = 0, False, children
        self._began = time.perf_counter()
        self._start = probe.counters()
        self._keep(self._look(Occasion.START))
        self._surveyor.hurry = Hurry(set())
        _active.append(self)
        events.observers.append(self._observe)
        sites.start_recording(self, self._on_moment, self._peaks.before)
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self in _active:
            with self._busy:
                try:
                    for sample in probe.quietly(self._last_samples):
                        self._keep(sample)
                    self._write_peak(self._peaks.final_peak)
                finally:
                    self._stop()
        self.report = self._diagnose(self._samples)
        try:
            probe.check()
        except PyArrayError as error:
            self.report.notes.append(f"This report may be wrong. {error}")

    def _report_so_far(self) -> LeakReport:
        """As if the program ended now. This leaves the final verdict as it would have been."""
        with self._busy:
            ending = probe.quietly(self._last_samples)
            report = self._diagnose([*self._samples, *ending])
        return replace(report, at_exit=[], running=True)

    def _diagnose(self, samples: list[Sample]) -> LeakReport:
        report = diagnose(samples, self._timeline, self._ignore)
        report.rank, report.peak = ranks.rank(), self._peaks.final_peak()
        report._calls, report._peak_shares = self._stacks.calls, self._peaks.shares()
        if self._failed:
            report.notes.append("Some samples are missing: there was no memory to take them.")
        if forks.started() != self._children:
            report.notes.append(UNWATCHED_CHILDREN)
        return report

    def _is_free(self) -> bool:
        """Under the lock, pyarray is halfway through something."""
        return not lock._is_owned() and not self._busy.locked()  # type: ignore[attr-defined]

    def _stop(self) -> None:
        _active.remove(self)
        events.observers.remove(self._observe)
        probe.unwatch(self)
        probe.log_births(None)
        if self._writer:
            self._writer.close()

    def _on_moment(self, evaluated: bool) -> int:
        """The probe calls this on the program's thread. Returns the tick for the next call."""
        if self._peaks.explanations != self._explanations:
            self._write_peak(self._peaks.peak)
        ticks, evaluations = self._progress()
        occasion = self._schedule.occasion(ticks, evaluations, evaluated=evaluated)
        if occasion and not self._look_if_free(occasion):
            return self._start.ticks + ticks + _LATER
        return self._start.ticks + self._schedule.alarm

    def _look_if_free(self, occasion: Occasion) -> bool:
        if not self._is_free() or probe.is_tracing():  # There the arrays are stand-ins.
            return False
        with self._busy:
            if self not in _active:
                return False
            try:
                self._keep(sample := self._look(occasion))
            except MemoryError:
                self._failed, sample = True, self._samples[-1]
            self._schedule.looked(occasion, *self._progress(), sample.totals.arrays)
        return True

    def _progress(self) -> tuple[int, int]:
        """The ticks and the evaluations since recording began."""
        now = probe.counters()
        return now.ticks - self._start.ticks, now.evaluations - self._start.evaluations

    def _look(self, occasion: Occasion) -> Sample:
        start = time.perf_counter()
        sample, self._births = self._sample(self._surveyor, occasion), []
        pool = self._samples[-1].totals.pool_bytes if self._samples else 0
        probe.log_births(self._births if sample.totals.pool_bytes > pool + _POOL_GROWTH else None)
        self._began += time.perf_counter() - start  # The timeline shows the program's own time.
        return sample

    def _sample(self, surveyor: Surveyor, occasion: Occasion) -> Sample:
        """It reads MLX's counters as they are, and says if work may have been in flight."""
        seconds, in_flight = self._seconds(), probe.in_flight()
        sample = surveyor.survey().sample
        sample.occasion, sample.in_flight = occasion, in_flight or probe.in_flight()
        sample.seconds, sample.step = seconds, self._steps
        sample.ticks, sample.evaluations = probe.counters().ticks, self._progress()[1]
        sample.requests = sites.requests(self._births.copy(), self._stacks)
        return sample

    def _last_samples(self) -> list[Sample]:
        end = self._sample(self._surveyor.thorough(), Occasion.END)
        return [_closing(self._samples[-1], self._surveyor.witnesses, end), end]

    def _keep(self, sample: Sample) -> None:
        self._samples.add(sample)
        with lock:
            self._timeline.add(Point(sample.seconds, sample.totals))
            self._write({"sample": sample})
        self._write_peak(self._peaks.peak)

    def _write_peak(self, find: Callable[[], Peak | None]) -> None:
        """The last one written holds. It changes also when what it held is used after all."""
        with lock:
            self._explanations = self._peaks.explanations
            if self._writer and (peak := find()) != self._written_peak:
                self._write({"peak": peak, "peak_shares": self._peaks.shares()})
                self._written_peak = peak

    def _write(self, line: dict[str, object]) -> None:
        """After any new calls, to which it may refer."""
        if self._writer:
            if new := list(islice(self._stacks.calls.values(), self._written_calls, None)):
                self._writer.write({"calls": new})
                self._written_calls += len(new)
            self._writer.write(line)

    def _seconds(self) -> float:
        return round(time.perf_counter() - self._began, 6)

    def _mark(self, label: str) -> None:
        self._steps += 1
        self._note(Mark(self._seconds(), label))

    def _observe(self, kind: str, name: str | None) -> events.Ending:
        start, task = self._seconds(), _current_task()
        thread = threading.current_thread().name + (f" {task.get_name()}" if task else "")

        def end(result: SweepResult, facts: object) -> None:
            if self in _active:
                duration = max(0.0, round(self._seconds() - start, 6))
                self._note(
                    Span(start, (name or kind)[:200], duration, result.released_bytes, thread)
                )

        return end

    def _note(self, entry: Mark | Span) -> None:
        with lock:
            self._timeline.add(entry)
            if self._writer:
                self._writer.write(entry, optional=True)


def _closing(last: Sample, witnesses: dict[Any, list[probe.Life]], end: Sample) -> Sample:
    """The program as it was at its last evaluation, which nobody knew to be the last.

    What it has let go of since, as when `main()` returned, is taken from the last look.
    """
    final, groups = probe.counters().evaluations, []
    remaining = {group.key: group for group in end.groups}
    by_oldest = {group.oldest: group for group in end.groups if group.oldest}
    for group in last.groups:
        later = remaining.pop(group.key, None)
        if not later and group.is_nameless:  # Such as a comprehension's list. It has a name now.
            later = by_oldest.get(group.oldest)
        if later and later.arrays + later.opaque >= group.arrays + group.opaque:
            groups.append(later)
        else:
            lasted = [life for life in witnesses[group.key] if not 0 < life.died <= final]
            groups.append(replace(group, lives=group.lives and dates(lasted), seen=last.ticks))
    for group in remaining.values():
        # Any others have only changed their holder, or have become garbage since.
        if group.oldest > (last.ticks or 0) and group.via[0] != "cycle":
            groups.append(group)
    fuller = end if end.totals.active_bytes >= last.totals.active_bytes else last
    pool = max(end.totals.pool_bytes, last.totals.pool_bytes)
    traced = max(end.compiled, last.compiled, key=lambda found: sum(c.traces for c in found))
    return replace(
        end,
        occasion=Occasion.CLOSING,
        totals=replace(fuller.totals, cache_bytes=pool - fuller.totals.active_bytes),
        in_flight=fuller.in_flight,
        groups=groups,
        compiled=traced,
    )


def _current_task() -> Any:
    asyncio = sys.modules.get("asyncio")
    return asyncio.current_task() if asyncio and asyncio._get_running_loop() else None


@cache
def _forget_in_forks() -> None:
    def forget() -> None:
        """A child must not write to its parent's recording."""
        for recorder in _active.copy():
            recorder._stop()

    os.register_at_fork(after_in_child=forget)


def record(path: storage.FilePath | None = None, *, ignore: str | Iterable[str] = ()) -> Recorder:
    """A `with` block whose memory is sampled, and appended to `path` as it goes.

    Afterwards `.report` has the findings, less the kinds and holder paths in `ignore`.
    """
    open_writer = partial(Writer, path) if path is not None else lambda: None
    return Recorder(open_writer, [ignore] if isinstance(ignore, str) else list(ignore))


def mark(label: str = "") -> None:
    """Mark the end of a step in the recording. Does nothing if there is none."""
    for recorder in _active:
        recorder._mark(str(label)[:200])
