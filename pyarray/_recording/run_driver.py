"""Recording a program that has no step function. The program's own work sets off each sample."""

import _thread
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from pyarray._base import events
from pyarray._base.errors import PyArrayError
from pyarray._cpython.locking import is_held_here, lock
from pyarray._diagnosis.judge import judge
from pyarray._diagnosis.report import LeakReport
from pyarray._inspection.holder_search import SearchCache
from pyarray._inspection.lives import LiveRow
from pyarray._lifetime.result import SweepResult
from pyarray._probe import probe
from pyarray._records.recording import Recording, RecordingKind
from pyarray._records.sample import NO_CACHE_LIMIT, Occasion, Sample
from pyarray._records.sums import Idle
from pyarray._records.timeline import Mark, Span
from pyarray._records.writer import Writer

from .closing import closing_sample
from .driver import Driver, earlier_cache_limit
from .idle import Unloads, idle
from .schedule import Schedule

# A sample that cannot be taken now is tried again after this many ticks.
_LATER = 256
_LONGEST_LABEL = 200

running: list["RunDriver"] = []


class RunDriver(Driver):
    """A recording of a run, which begins when this is made and goes on until `finish`.

    `notes` gives any further notes for a report. `from_first_array` says that the probe has been
    armed since MLX was imported, and so has seen everything.
    """

    def __init__(
        self,
        writer: Writer | None,
        ignore: list[str],
        notes: Callable[[], list[str]],
        *,
        redact: bool = False,
        from_first_array: bool = False,
    ) -> None:
        _stop_in_forks()
        limit = NO_CACHE_LIMIT if from_first_array else earlier_cache_limit(may_wait=False)
        super().__init__(RecordingKind.RUN, cache_limit=limit, writer=writer, redact=redact)
        self._ignore, self._notes = ignore, notes
        self._schedule, self._unloads = Schedule(), Unloads()
        self._search_cache = SearchCache(self.sampler.without_arrays)
        self._busy = _thread.allocate_lock()
        self._explanations, self._has_missed_samples = 0, False
        first = self.take_sample(Occasion.START, self._search_cache if from_first_array else None)
        # The last sample of the program's work, and the last of any kind.
        self._working = self._latest = first
        running.append(self)
        events.observers.append(self._observe)
        self.watch(self._on_moment, self._on_clearing)

    def finish(self) -> None:
        """Take the last samples, and stop. This may be called again."""
        if self not in running:
            return
        with self._busy:
            try:
                ending, _ = probe.quietly(self._ending)
                self.conclude(self.peaks.final_peak(), self._idle())
                for sample in ending:
                    self.keep(sample)
            finally:
                self.stop()

    def stop(self) -> None:
        running.remove(self)
        events.observers.remove(self._observe)
        super().stop()

    def report(self) -> LeakReport:
        """Return the report of a recording that has finished."""
        return self._judged(self.recording)

    def report_so_far(self) -> LeakReport:
        """Return the report as if the program ended now. That changes nothing in the recording."""
        with self._busy:
            ending, rows = probe.quietly(self._ending)
            idle_holders = self._idle((ending[-1], rows))
            with lock:
                self._write(None)
                so_far = replace(
                    self.recording,
                    samples=[*self.recording.samples, *self.safe(ending)],
                    peak=self.safe(self.peaks.final_peak()),
                    peak_shares=self.peaks.shares(),
                    idle=self.safe(idle_holders),
                    budget=self.peaks.budget,
                    refusal=self.safe(self.peaks.refusal),
                    running=True,
                )
            return self._judged(so_far)

    def is_free(self) -> bool:
        """Whether a sample can be taken now, on this thread."""
        return not is_held_here() and not self._busy.locked()

    def mark(self, label: str) -> None:
        self.steps += 1
        self.note(Mark(self.seconds(), label[:_LONGEST_LABEL]))

    def _judged(self, recording: Recording) -> LeakReport:
        missing = "Some samples are missing: there was no memory to take them."
        notes = [missing] * self._has_missed_samples + self._notes()
        try:
            probe.check()
        except PyArrayError as error:
            notes.append(f"This report may be wrong. {error}")
        return judge(replace(recording, notes=notes), self._ignore)

    def _on_moment(self, evaluated: bool) -> int:
        """Take a sample if one is due, and return the tick at which the probe is to call again."""
        if self.peaks.explanations != self._explanations:
            self._explanations = self.peaks.explanations
            self.store(self._idle)
        ticks, evaluations = self._progress()
        occasion = self._schedule.occasion(ticks, evaluations, evaluated=evaluated)
        if occasion and not self._sample_if_free(occasion, self._search_cache):
            return self.start.ticks + ticks + _LATER
        return self.start.ticks + self._schedule.alarm

    def _on_clearing(self, is_collection: bool) -> None:
        if self._unloads.is_worth_a_sample(self._latest[0], is_collection=is_collection):
            # What should have gone is often where only a long search finds it.
            thorough = SearchCache(self.sampler.without_arrays, at_once=True)
            self._sample_if_free(Occasion.UNLOAD, thorough)

    def _sample_if_free(self, occasion: Occasion, search_cache: SearchCache) -> bool:
        if not self.is_free() or probe.is_tracing():  # There the arrays are stand-ins.
            return False
        with self._busy:
            if self not in running:
                return False
            try:
                self._latest = self.take_sample(occasion, search_cache)
            except MemoryError:
                self._has_missed_samples = True
            if occasion != Occasion.UNLOAD:
                self._working = self._latest
                self._schedule.sampled(occasion, *self._progress(), self._latest[0])
            self.store(self._idle)
        return True

    def _progress(self) -> tuple[int, int]:
        """Return the ticks and the evaluations since recording began."""
        now = probe.counters()
        return now.ticks - self.start.ticks, now.evaluations - self.start.evaluations

    def _idle(self, now: tuple[Sample, list[LiveRow]] | None = None) -> list[Idle]:
        rounds = probe.counters().rounds - self.start.rounds
        return idle(*now or self._latest, self.recording.samples, rounds, self._unloads)

    def _ending(self) -> tuple[list[Sample], list[LiveRow]]:
        """Return the closing sample, a sample of now, and the live rows of the latter."""
        end, rows = self.measure(Occasion.END, None)
        return [closing_sample(*self._working, end), end], rows

    def _observe(self, kind: str, name: str | None) -> events.Ending:
        """Note the start of a scope or a sweep, and return what puts it on the timeline."""
        start, task = self.seconds(), _current_task()
        thread = threading.current_thread().name + (f" {task.get_name()}" if task else "")

        def end(result: SweepResult, facts: object) -> None:
            if self in running:
                duration = max(0.0, round(self.seconds() - start, 6))
                label = (name or kind)[:_LONGEST_LABEL]
                self.note(Span(start, label, duration, result.released_bytes, thread))

        return end


def _current_task() -> Any:
    asyncio = sys.modules.get("asyncio")
    return asyncio.current_task() if asyncio and asyncio._get_running_loop() else None


@cache
def _stop_in_forks() -> None:
    """Arrange that a child never writes to its parent's recording."""

    def stop_all() -> None:
        for driver in running.copy():
            driver.stop()

    os.register_at_fork(after_in_child=stop_all)
