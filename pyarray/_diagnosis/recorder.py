"""Watching a program that has no step function."""

import _thread
import os
import sys
import threading
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from typing import Any, Self

from pyarray._arrays.placeholder import in_transform
from pyarray._base import events, ranks
from pyarray._cpython.locking import lock
from pyarray._holders import work
from pyarray._inspection import sites, storage
from pyarray._inspection.finder import Hurry
from pyarray._inspection.sample import Occasion, Sample
from pyarray._inspection.stacks import Calls, Stacks
from pyarray._inspection.survey import Surveyor, dates
from pyarray._lifetime.sweep import SweepResult
from pyarray._native import probe
from pyarray._peaks.records import Peak
from pyarray._peaks.watch import PeakWatch

from .journal import Samples, Writer
from .report import LeakReport
from .schedule import Schedule
from .timeline import Mark, Point, Span, Timeline
from .verdict import diagnose

# A look that cannot be taken now is tried again after this many ticks.
_LATER = 256
# Which lines ask for buffers is noted only while MLX's pool has grown by this since the last look.
_POOL_GROWTH = 256 << 10

UNWATCHED_CHILDREN = (
    "The program started child processes, which were not watched. `pyarray run --children` "
    "watches them."
)

_active: list["Recorder"] = []
_forks = 0


class Recorder:
    """What `record()` returns."""

    report: LeakReport
    """The findings, once the `with` block has ended."""

    def __init__(self, path: storage.FilePath | None, ignore: list[str]) -> None:
        self._path, self._ignore = path, ignore

    def __enter__(self) -> Self:
        probe.make_ready()
        _watch_forks()
        self._stacks, self._written_calls = Stacks(), 0
        self._peaks, self._explanations = PeakWatch(self._stacks), 0
        self._written_peak: Peak | None = None
        self._writer = Writer(self._path) if self._path is not None else None
        self._samples, self._timeline = Samples[Sample](), Timeline()
        self._surveyor, self._schedule = Surveyor(stacks=self._stacks), Schedule()
        self._busy = _thread.allocate_lock()
        self._births: list[tuple[int, Calls]] = []
        self._steps, self._failed, self._children = 0, False, _children()
        self._began = time.perf_counter()
        self._first_tick, self._first_evaluation, self._async = probe.counters()
        probe.quietly(in_transform)  # Its first call allocates.
        self._keep(self._look(Occasion.START))
        self._surveyor.hurry = Hurry()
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
                finally:
                    self._stop()
        self.report = self._diagnose(self._samples)

    def _report_so_far(self) -> LeakReport:
        """As if the program ended now. This leaves the final verdict as it would have been."""
        with self._busy:
            ending = probe.quietly(partial(self._last_samples, wait=False))
            report = self._diagnose([*self._samples, *ending])
        return replace(report, at_exit=[], running=True)

    def _diagnose(self, samples: list[Sample]) -> LeakReport:
        report = diagnose(samples, self._timeline, self._ignore)
        report.rank, report.peak = ranks.rank(), self._peaks.peak()
        report._calls, report._peak_shares = self._stacks.calls, self._peaks.shares()
        if self._failed:
            report.notes.append("Some samples are missing: there was no memory to take them.")
        if _children() != self._children:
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
            self._write_peak()
        ticks, evaluations = self._progress()
        ticks -= self._first_tick
        occasion = self._schedule.occasion(ticks, evaluations, evaluated=evaluated)
        if occasion and not self._look_if_free(occasion):
            return self._first_tick + ticks + _LATER
        return self._first_tick + self._schedule.alarm

    def _look_if_free(self, occasion: Occasion) -> bool:
        if not self._is_free() or in_transform():  # There the arrays are stand-ins.
            return False
        with self._busy:
            if self not in _active:
                return False
            try:
                self._keep(sample := self._look(occasion))
            except MemoryError:
                self._failed, sample = True, self._samples[-1]
            ticks, evaluations = self._progress()
            self._schedule.looked(
                occasion, ticks - self._first_tick, evaluations, sample.totals.arrays
            )
        return True

    def _progress(self) -> tuple[int, int]:
        ticks, evaluations, _ = probe.counters()
        return ticks, evaluations - self._first_evaluation

    def _look(self, occasion: Occasion) -> Sample:
        start = time.perf_counter()
        # Waiting for work that the program chose not to wait for could deadlock it.
        earlier, self._async = self._async, probe.counters()[2]
        in_flight = self._async != earlier
        if not in_flight and occasion is not Occasion.START:
            work.wait_for_default_stream()
        sample, self._births = self._sample(self._surveyor, occasion, in_flight), []
        pool = self._samples[-1].totals.pool_bytes if self._samples else 0
        probe.log_births(self._births if sample.totals.pool_bytes > pool + _POOL_GROWTH else None)
        self._began += time.perf_counter() - start  # The timeline shows the program's own time.
        return sample

    def _sample(self, surveyor: Surveyor, occasion: Occasion, in_flight: bool) -> Sample:
        seconds, in_flight = self._seconds(), in_flight or bool(self._peaks.evaluating)
        sample = surveyor.survey().sample
        sample.occasion, sample.in_flight = occasion, in_flight or bool(self._peaks.evaluating)
        sample.seconds, sample.step = seconds, self._steps
        sample.ticks, sample.evaluations = self._progress()
        sample.requests = sites.requests(self._births.copy(), self._stacks)
        return sample

    def _last_samples(self, wait: bool = True) -> list[Sample]:
        if wait:
            work.wait(self._peaks.evaluating.copy())
        in_flight = not wait and probe.counters()[2] != self._async
        end = self._sample(self._surveyor.thorough(), Occasion.END, in_flight)
        return [_closing(self._samples[-1], self._surveyor.witnesses, end), end]

    def _keep(self, sample: Sample) -> None:
        self._samples.add(sample)
        with lock:
            self._timeline.add(Point(sample.seconds, sample.totals))
            self._write({"sample": sample})
        self._write_peak()

    def _write_peak(self) -> None:
        """The last one written holds. It changes also when what it held is used after all."""
        with lock:
            self._explanations = self._peaks.explanations
            if self._writer and (peak := self._peaks.peak()) != self._written_peak:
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
    final, groups = probe.counters()[1], []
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


def _children() -> tuple[int, bool]:
    """Something that changes when the program starts its first Python child."""
    # `multiprocessing` imports this as it starts a process, by whichever method.
    return _forks, "multiprocessing.popen_fork" in sys.modules


@cache
def _watch_forks() -> None:
    def count() -> None:
        global _forks
        _forks += 1

    def forget() -> None:
        """A child must not write to its parent's recording."""
        for recorder in _active.copy():
            recorder._stop()

    os.register_at_fork(after_in_parent=count, after_in_child=forget)


def record(path: storage.FilePath | None = None, *, ignore: str | Iterable[str] = ()) -> Recorder:
    """A `with` block whose memory is sampled, and appended to `path` as it goes.

    Afterwards `.report` has the findings, less the kinds and holder paths in `ignore`.
    """
    return Recorder(path, [ignore] if isinstance(ignore, str) else list(ignore))


def mark(label: str = "") -> None:
    """Mark the end of a step in the recording. Does nothing if there is none."""
    for recorder in _active:
        recorder._mark(str(label)[:200])
