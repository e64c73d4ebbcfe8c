"""What every recording does: it takes samples when told to, watches the peak, and writes both."""

import time
from collections.abc import Callable
from itertools import islice
from typing import TypeVar

import mlx.core as mx

from pyarray._base import ranks
from pyarray._cpython.locking import lock
from pyarray._holders.roots import Roots
from pyarray._inspection import sites
from pyarray._inspection.holder_search import SearchCache
from pyarray._inspection.lives import LiveRow
from pyarray._inspection.sampler import Sampler
from pyarray._inspection.stacks import Calls, Stacks
from pyarray._peaks.watch import PeakWatch
from pyarray._probe import probe
from pyarray._records.peak import Peak
from pyarray._records.recording import Recording, RecordingKind, add_thinning
from pyarray._records.redaction import redacted
from pyarray._records.sample import CPU_CACHE_LIMIT, NO_CACHE_LIMIT, Occasion, Sample
from pyarray._records.sums import Idle
from pyarray._records.timeline import Mark, Point, Span, StepPeak
from pyarray._records.writer import Writer

T = TypeVar("T")

# Which lines ask for buffers is noted only once MLX's pool has grown by the first since the last
# sample, or while it is larger than the peak by the second.
_POOL_GROWTH, _POOL_BEYOND_PEAK = 256 << 10, 2 << 20


def earlier_cache_limit(*, may_wait: bool) -> int | None:
    """Return the cache limit that the program has set so far, or None if asking would wait."""
    if not (may_wait or mx.metal.is_available() or mx.cuda.is_available()):
        return None
    limit = probe.read_cache_limit()
    return NO_CACHE_LIMIT if limit == CPU_CACHE_LIMIT else limit


def _no_roots() -> Roots:
    return []


class Driver:
    """Takes a recording's samples. What the `first` roots reach is named after them."""

    def __init__(
        self,
        kind: RecordingKind,
        *,
        cache_limit: int | None,
        writer: Writer | None = None,
        redact: bool = False,
        first: Callable[[], Roots] = _no_roots,
    ) -> None:
        probe.make_ready()
        self._writer, self._redact, self._first = writer, redact, first
        self._stacks, self._cache_limit = Stacks(), cache_limit
        self.sampler = Sampler(self._stacks)
        self.peaks = PeakWatch(self.sampler, self._stacks, first, self._note_step)
        self.recording = Recording(kind=kind, rank=ranks.rank())
        self.start, self._began, self.steps = probe.counters(), time.perf_counter(), 0
        self._births: list[tuple[int, Calls]] = []

    def watch(
        self,
        on_moment: Callable[[bool], int] | None = None,
        on_clearing: Callable[[bool], None] | None = None,
    ) -> None:
        self.peaks.watch()
        sites.start_recording(self, on_moment, on_clearing)

    def stop(self) -> None:
        probe.unwatch(self)
        self.peaks.stop()
        probe.log_births(None)
        if self._writer:
            self._writer.close()

    def seconds(self) -> float:
        return round(time.perf_counter() - self._began, 6)

    def measure(
        self, occasion: Occasion, search_cache: SearchCache | None
    ) -> tuple[Sample, list[LiveRow]]:
        """Return a sample of now, without adding it to the recording or waiting for MLX's work."""
        seconds, in_flight = self.seconds(), probe.in_flight()
        with lock:
            live = self.sampler.take(self._first(), search_cache)
            self.peaks.explain_copies(live)
            sample, rows = live.sample, live.live_rows
            del live
        now = probe.counters()
        sample.occasion, sample.in_flight = occasion, in_flight or probe.in_flight()
        sample.seconds, sample.step = seconds, self.steps
        sample.ticks, sample.evaluations = now.ticks, now.evaluations - self.start.evaluations
        sample._rounds = now.rounds - self.start.rounds
        limit = probe.chosen_cache_limit()
        sample.cache_limit = self._cache_limit if limit is None else min(limit, NO_CACHE_LIMIT)
        sample.requests = sites.requests(self._births.copy(), self._stacks)
        return sample, rows

    def take_sample(
        self, occasion: Occasion, search_cache: SearchCache | None
    ) -> tuple[Sample, list[LiveRow]]:
        """Take a sample, add it to the recording, and return it with its live rows."""
        start, earlier = time.perf_counter(), self.recording.samples[-1:]
        if occasion == Occasion.UNLOAD:
            self.sampler.forget_stable_rows()
        sample, rows = self.measure(occasion, search_cache)
        if occasion == Occasion.BIRTHS:  # What is being built has yet to get its variable.
            self.sampler.forget_stable_rows()
        pool, self._births = sample.totals.pool_bytes, []
        is_filling = pool > sum(each.totals.pool_bytes for each in earlier) + _POOL_GROWTH
        is_large = pool > mx.get_peak_memory() + _POOL_BEYOND_PEAK
        is_wanted = is_filling or is_large or occasion == Occasion.STEP
        probe.log_births(self._births if is_wanted else None)
        self._began += time.perf_counter() - start  # The timeline shows the program's own time.
        self.keep(sample)
        return sample, rows

    def keep(self, sample: Sample) -> None:
        sample = self.safe(sample)
        with lock:
            add_thinning(self.recording.samples, sample)
            self.recording.timeline.add(Point(self.recording.time_of(sample), sample.totals))
            self._write({"sample": sample})

    def _note_step(self, peak: int) -> None:
        has_steps = self.recording.kind is RecordingKind.STEPS
        self.note(StepPeak(self.steps if has_steps else self.seconds(), peak))

    def note(self, entry: Mark | Span | StepPeak) -> None:
        with lock:
            self.recording.timeline.add(entry)
            if self._writer:
                self._writer.write(entry, optional=True)

    def store(self, idle: Callable[[], list[Idle]]) -> None:
        """Bring the recording's file up to date, for a process that may be killed or followed."""
        if self._writer:
            self.conclude(self.peaks.peak(), idle())

    def conclude(self, peak: Peak | None, idle: list[Idle]) -> None:
        """Store the peak, the idle holders and the budget.

        In a file, the last line of each kind holds.
        """
        recording, peak, idle = self.recording, self.safe(peak), self.safe(idle)
        with lock:
            if peak != recording.peak:
                recording.peak, recording.peak_shares = peak, self.peaks.shares()
                self._write({"peak": peak, "peak_shares": recording.peak_shares})
            if idle != recording.idle:
                recording.idle = idle
                self._write({"idle": idle})
            budget, refusal = self.peaks.budget, self.safe(self.peaks.refusal)
            if (budget, refusal) != (recording.budget, recording.refusal):
                recording.budget, recording.refusal = budget, refusal
                self._write({"budget": budget, "refusal": refusal})
            self._write(None)

    def safe(self, record: T) -> T:
        return redacted(record) if self._redact else record

    def _write(self, line: dict[str, object] | None) -> None:
        """Write a line to the file, after any new calls that it may refer to."""
        calls = self.recording.calls
        new = self.safe(list(islice(self._stacks.calls.values(), len(calls), None)))
        calls |= {call.number: call for call in new}
        for each in ({"calls": new} if new else None, line):
            if each and self._writer:
                self._writer.write(each)
