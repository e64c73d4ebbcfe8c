"""Watching a program that has no step function."""

import _thread
import os
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from typing import Any, Self

from pyarray._base import events, forks
from pyarray._base.errors import PyArrayError
from pyarray._base.files import FilePath
from pyarray._cpython.locking import lock
from pyarray._diagnosis.judge import judge
from pyarray._diagnosis.report import LeakReport
from pyarray._inspection.holder_search import SearchCache
from pyarray._inspection.lives import LiveRow
from pyarray._lifetime.result import SweepResult
from pyarray._probe import probe
from pyarray._records.recording import Recording
from pyarray._records.sample import NO_CACHE_LIMIT, Occasion, Sample
from pyarray._records.sums import HolderAtSite
from pyarray._records.timeline import Mark, Span, Timeline
from pyarray._records.writer import Writer

from .closing import closing_sample
from .driver import Driver, earlier_cache_limit
from .idle import Unloads, idle
from .schedule import Schedule

# A look that cannot be taken now is tried again after this many ticks.
_LATER = 256
_LONGEST_LABEL = 200

_active: list["Recorder"] = []


class Recorder:
    """What `record()` returns."""

    report: LeakReport
    """The findings, once the `with` block has ended."""

    def __init__(
        self,
        open_writer: Callable[[], Writer | None],
        ignore: list[str],
        *,
        redact: bool,
        notes: Callable[[], list[str]] | None = None,
    ) -> None:
        self._open_writer, self._ignore, self._redact = open_writer, ignore, redact
        self._notes = notes

    def __enter__(self) -> Self:
        return self._begin(knows_every_array=False)

    def _begin(self, *, knows_every_array: bool) -> Self:
        _forget_in_forks()
        self._more_notes = self._notes or partial(forks.notes, forks.started())
        limit = NO_CACHE_LIMIT if knows_every_array else earlier_cache_limit(may_wait=False)
        self._driver = Driver(
            Timeline(), cache_limit=limit, writer=self._open_writer(), redact=self._redact
        )
        self._schedule, self._unloads = Schedule(), Unloads()
        self._search_cache = SearchCache(self._driver.sampler.without_arrays)
        self._busy = _thread.allocate_lock()
        self._explanations, self._failed = 0, False
        search_cache = self._search_cache if knows_every_array else None
        # The last look at the program's work, and the last of any kind.
        self._working = self._latest = self._driver.look(Occasion.START, search_cache)
        _active.append(self)
        events.observers.append(self._observe)
        self._driver.watch(self._on_moment, self._on_clearing)
        return self

    def __exit__(self, *exc_info: object) -> None:
        driver = self._driver
        if self in _active:
            with self._busy:
                try:
                    ending, _ = probe.quietly(self._ending)
                    driver.conclude(driver.peaks.final_peak(), self._idle())
                    for sample in ending:
                        driver.keep(sample)
                finally:
                    self._stop()
        self.report = self._judged(driver.recording)

    def _report_so_far(self) -> LeakReport:
        with self._busy:
            ending, rows = probe.quietly(self._ending)
            return self._judged(self._driver.so_far(ending, self._idle((ending[-1], rows))))

    def _judged(self, recording: Recording) -> LeakReport:
        notes = ["Some samples are missing: there was no memory to take them."] * self._failed
        notes += self._more_notes()
        try:
            probe.check()
        except PyArrayError as error:
            notes.append(f"This report may be wrong. {error}")
        return judge(replace(recording, notes=notes), self._ignore)

    def _is_free(self) -> bool:
        """Under the lock, pyarray is halfway through something."""
        return not lock._is_owned() and not self._busy.locked()  # type: ignore[attr-defined]

    def _stop(self) -> None:
        _active.remove(self)
        events.observers.remove(self._observe)
        self._driver.stop()

    def _on_moment(self, evaluated: bool) -> int:
        """The probe calls this on the program's thread. Returns the tick for the next call."""
        driver = self._driver
        if driver.peaks.explanations != self._explanations:
            self._explanations = driver.peaks.explanations
            driver.store(self._idle)
        ticks, evaluations = self._progress()
        occasion = self._schedule.occasion(ticks, evaluations, evaluated=evaluated)
        if occasion and not self._sample_if_free(occasion, self._search_cache):
            return driver.start.ticks + ticks + _LATER
        return driver.start.ticks + self._schedule.alarm

    def _on_clearing(self, is_collection: bool) -> None:
        if self._unloads.is_worth_a_sample(self._latest[0], is_collection=is_collection):
            # What should have gone is often where only a long search finds it.
            self._sample_if_free(
                Occasion.UNLOAD, SearchCache(self._search_cache.without_arrays, at_once=True)
            )

    def _sample_if_free(self, occasion: Occasion, search_cache: SearchCache) -> bool:
        if not self._is_free() or probe.is_tracing():  # There the arrays are stand-ins.
            return False
        with self._busy:
            if self not in _active:
                return False
            try:
                self._latest = self._driver.look(occasion, search_cache)
            except MemoryError:
                self._failed = True
            if occasion != Occasion.UNLOAD:
                self._working = self._latest
                self._schedule.looked(occasion, *self._progress(), self._latest[0])
            self._driver.store(self._idle)
        return True

    def _progress(self) -> tuple[int, int]:
        """The ticks and the evaluations since recording began."""
        now, start = probe.counters(), self._driver.start
        return now.ticks - start.ticks, now.evaluations - start.evaluations

    def _idle(self, look: tuple[Sample, list[LiveRow]] | None = None) -> list[HolderAtSite]:
        rounds = probe.counters().rounds - self._driver.start.rounds
        return idle(*look or self._latest, self._driver.recording.samples, rounds, self._unloads)

    def _ending(self) -> tuple[list[Sample], list[LiveRow]]:
        end, rows = self._driver.survey(Occasion.END, None)
        return [closing_sample(*self._working, end), end], rows

    def _mark(self, label: str) -> None:
        self._driver.steps += 1
        self._driver.note(Mark(self._driver.seconds(), label))

    def _observe(self, kind: str, name: str | None) -> events.Ending:
        start, task = self._driver.seconds(), _current_task()
        thread = threading.current_thread().name + (f" {task.get_name()}" if task else "")

        def end(result: SweepResult, facts: object) -> None:
            if self in _active:
                duration = max(0.0, round(self._driver.seconds() - start, 6))
                label = (name or kind)[:_LONGEST_LABEL]
                self._driver.note(Span(start, label, duration, result.released_bytes, thread))

        return end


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


def record(
    path: FilePath | None = None, *, ignore: str | Iterable[str] = (), redact: bool = False
) -> Recorder:
    """A `with` block whose memory is sampled, and appended to `path` as it goes.

    Afterwards `.report` has the findings, less the kinds and holder paths in `ignore`. `redact`
    leaves dict keys and source lines out of both.
    """
    open_writer = partial(Writer, path) if path is not None else lambda: None
    patterns = [ignore] if isinstance(ignore, str) else list(ignore)
    return Recorder(open_writer, patterns, redact=redact)


def mark(label: str = "") -> None:
    """Mark the end of a step in the recording. Does nothing if there is none."""
    for recorder in _active:
        recorder._mark(str(label)[:_LONGEST_LABEL])
