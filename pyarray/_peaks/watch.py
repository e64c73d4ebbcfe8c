"""Finding a program's highest evaluation as it runs, and deciding when to explain it."""

import math
from collections.abc import Callable, Hashable
from functools import partial

import mlx.core as mx

from pyarray._base.text import format_bytes
from pyarray._cpython.locking import lock
from pyarray._holders.roots import Roots
from pyarray._inspection import loads
from pyarray._inspection.rows import LiveSample
from pyarray._inspection.sampler import Sampler
from pyarray._inspection.sites import running_lines, running_site
from pyarray._inspection.stacks import Stacks
from pyarray._model import loader
from pyarray._model.interface import Outline
from pyarray._probe import probe
from pyarray._records.advice import LEAST_SAVING, WORTHWHILE
from pyarray._records.budgets import BudgetUse, Refusal
from pyarray._records.peak import NEGLIGIBLE, Offloaded, Peak, PeakShares

from . import advice, commands
from . import evaluation as evaluations
from .dead_locals import ChunkForecast
from .evaluation import Ending, Evaluation
from .explanation import NOTHING, Explainer, Explanation
from .fits import Fits, StepPeaks
from .forecast import Before, Forecast, Offload
from .lowest import HighestGraphs, Lowest

# Explaining takes a sample. So a line is explained again only once its peak is 4% higher, and
# by more if there are many arrays to sample.
_GROWTH, _LEAST_GROWTH, _GROWTH_FOR_EACH_ARRAY = 1.04, 8 << 10, 512
_FEW_ARRAYS = 500
# Each copy of a model that is being loaded sets a new peak. Until the load is over, those are
# explained only where copying took longer than a sample would.
_GROWTH_WHILE_COPYING, _COPIED_FOR_EACH_ARRAY = 1.5, 512 << 10
_QUICK_SAMPLE = 32  # Arrays.


def _covers(explained: Explanation, peak: int, *, is_copying: bool) -> bool:
    growth, for_each = _GROWTH, _GROWTH_FOR_EACH_ARRAY
    if is_copying and probe.count_recorded() > _QUICK_SAMPLE:
        growth, for_each = _GROWTH_WHILE_COPYING, _COPIED_FOR_EACH_ARRAY
    least = for_each * max(0, probe.count_recorded() - _FEW_ARRAYS)
    least += _LEAST_GROWTH if explained.bytes else 0
    return peak <= max(explained.bytes * growth, explained.bytes + least)


def _by_chance(peak: int) -> float:
    """Return by how much two peaks can differ and still tie.

    When MLX frees a few scalars, and which cached buffers it reuses, differs from run to run.
    """
    return min(LEAST_SAVING, NEGLIGIBLE * peak)


class PeakWatch:
    """Watches evaluations and replays a graph only if it may set a new peak.

    `on_step` gets the peak of each evaluation under a budget that fits.
    """

    def __init__(
        self,
        sampler: Sampler,
        stacks: Stacks,
        first: Callable[[], Roots],
        on_step: Callable[[int], None],
    ) -> None:
        self._model, self._on_step = loader.load_if_possible(), on_step
        self._explainer, self.explanations = Explainer(self._model, sampler, stacks, first), 0
        self._was_refused, self._step_peaks = False, StepPeaks()
        self._by_site: dict[str | None, Explanation] = {}
        self._bytes, self._measured = 0, True
        self._site: str | None = None
        self._tied_at, self._tied = 0, set[str | None]()
        """A peak, and the lines that have tied for it. The one that joined last is `_site`."""
        self._modelled = 0
        """The model's figure for the peak that was explained last."""
        self._compared = set[tuple[Hashable, int]]()
        """The lines and rough bounds of the evaluations that were checked for a tie."""
        self._is_copying = False
        """Whether a copy set the peak, and no evaluation has done work since."""
        self._fits, self._graphs = Fits(), HighestGraphs(self._model) if self._model else None
        self._chunk = self._model and self._graphs and ChunkForecast(self._model, self._graphs)
        self._forecast = Forecast(self._model) if self._model else None
        self._offloaded_before = self._model.offloaded() if self._model else None
        self._weights_bytes = 0
        """The most that offloaded weights came to."""
        self.budget: BudgetUse | None = None
        self.refusal: Refusal | None = None
        """The refused evaluation that needed the most memory."""

    def watch(self) -> None:
        evaluations.watch(self, self._before)
        if self._model:
            loads.watch(self, self._model)

    def stop(self) -> None:
        evaluations.unwatch(self)
        loads.unwatch(self)

    def _before(self, evaluation: Evaluation) -> Ending:
        outline = evaluation.read(self._model) if self._model else None
        if self._is_copying and outline:
            self.explain_copies()
        if not (self._model and self._forecast and self._chunk):
            return partial(self._after, evaluation, None, (None, 0))
        if loader.has_stubs and (counters := self._model.offloaded())["is_active"]:
            self._weights_bytes = max(self._weights_bytes, counters["weights_bytes"])
        for_chunk = self._chunk.before(evaluation, self._bytes)
        return partial(self._after, evaluation, self._forecast.before(evaluation), for_chunk)

    def _after(
        self,
        evaluation: Evaluation,
        before: Before | None,
        for_chunk: tuple[Outline | None, int],
        succeeded: bool,
    ) -> None:
        self._was_refused |= not succeeded
        peak = evaluation.peak_above(self._bytes) if succeeded else None
        with lock:
            self._note_budget(evaluation, succeeded)
            if self._model and self._graphs and self._chunk:
                if not self._weights_bytes:
                    self._graphs.add(evaluation, after := mx.get_active_memory())
                    self._chunk.add(evaluation, after, *for_chunk)
                if succeeded and evaluation.plans:
                    self._fits.add(self._model, evaluation.plans)
            if succeeded and (step := self._step_peaks.of(evaluation)):
                self._on_step(step)
            if peak:
                self._note_peak(evaluation, peak)
            elif succeeded and evaluation.outline:
                self._note_any_tie(evaluation, evaluation.outline)
            if self._forecast:
                self._forecast.add(evaluation, before, self._bytes)
        if succeeded:
            self._explainer.note(evaluation)

    def _note_budget(self, evaluation: Evaluation, succeeded: bool) -> None:
        refusal, limit, use = evaluation.refusal, evaluation.limit, self.budget
        if refusal and (not self.refusal or refusal._needed > self.refusal._needed):
            self.refusal = refusal
        if not limit:
            return
        known = limit.bytes + (use.over_bytes if use else 0)
        if succeeded and (peak := evaluation.peak_above(known)) and peak > known:
            cause = "held" if evaluation.level > limit.bytes else "allocated"
            over = peak - limit.bytes
            self.budget = BudgetUse(**limit, over_bytes=over, site=running_site(), over_by=cause)
        elif not use or (not use.over_bytes and limit.bytes < use.bytes):
            self.budget = BudgetUse(**limit)

    def _note_peak(self, evaluation: Evaluation, peak: int) -> None:
        measured, is_copy = evaluation.is_measured, evaluation.is_copy
        if is_copy and not self._bytes:
            self._site, self._is_copying = running_site(), True
            self._by_site = {self._site: NOTHING}
        is_copying = is_copy and self._is_copying
        known = {
            site: each
            for site, each in self._by_site.items()
            if _covers(each, peak, is_copying=is_copying) and (each.bytes or is_copy)
        }
        # A small copy on top of a peak adds nothing to what is known of it.
        site = self._site if self._site in known and is_copy else running_site()
        # Another thread's short evaluation may have been credited with this one's peak.
        has_overlapped = evaluation.counter < self._bytes
        if has_overlapped or peak > self._tied_at + _by_chance(peak):
            self._tied_at, self._tied, self._compared = peak, set(), set()
        if site == self._site or site not in self._tied:
            self._by_site = known
            self._take_over(site, evaluation, peak)
        self._bytes, self._measured = peak, measured

    def _note_any_tie(self, evaluation: Evaluation, outline: Outline) -> None:
        """Let a line that ties for the peak take it over, as it would by a byte more."""
        margin = _by_chance(self._bytes)
        most = evaluation.level + (outline["bound"] or outline["pending_bytes"])
        if most < self._bytes - margin or evaluation.only_reads:
            return
        if (alike := (running_lines(), int(math.log(most + 1, _GROWTH)))) in self._compared:
            return
        self._compared.add(alike)
        if (site := running_site()) in self._tied:
            return
        # How far MLX runs ahead depends on timing, so lines that the model finds equal tie too.
        if any(abs(evaluation.modelled_peak - n) <= margin for n in (self._bytes, self._modelled)):
            self._take_over(site, evaluation, self._bytes)

    def _take_over(self, site: str | None, evaluation: Evaluation, peak: int) -> None:
        if site not in self._by_site:
            self._by_site[site] = self._explainer.explain(peak, evaluation)
            self._is_copying, self._modelled = evaluation.is_copy, evaluation.modelled_peak
            self.explanations += 1
        self._site = site
        self._tied.add(site)

    def explain_copies(self, sample: LiveSample | None = None) -> None:
        """Explain again a peak that copies have set, if their memory is still there.

        Given no sample of now, it takes one, and counts the load as over.
        """
        with lock:
            if self._is_copying and self._bytes / _GROWTH <= mx.get_active_memory() <= self._bytes:
                explain = partial(self._explainer.explain_copies, sample)
                self._by_site = {self._site: probe.quietly(explain)}
                self.explanations += 1
            self._is_copying &= sample is not None

    def shares(self) -> PeakShares | None:
        with lock:
            return self._by_site[self._site].shares if self._bytes else None

    def _offloaded(self) -> Offloaded | None:
        if not (self._weights_bytes and self._model and (before := self._offloaded_before)):
            return None
        now = self._model.offloaded()
        read, spilled = (
            now["read_bytes"] - before["read_bytes"],
            now["spilled_bytes"] - before["spilled_bytes"],
        )
        return Offloaded(self._weights_bytes, read, spilled)

    def peak(
        self, fit: Lowest | None = None, chunk: Lowest | None = None, offload: Offload | None = None
    ) -> Peak | None:
        """Return the highest peak so far, or None before anything was allocated."""
        with lock:
            if not self._bytes:
                return None
            found = self._by_site[self._site]
            held, options = found.outcome(was_refused=self._was_refused)
            total = sum(row.bytes for row in held) + sum(row.bytes for row in found.temporaries)
            notes = found.notes.copy()
            if found.bytes and self._bytes - found.bytes > NEGLIGIBLE * self._bytes:
                notes.append(
                    f"These parts are from when it had reached {format_bytes(found.bytes)}."
                )
            if not self._measured:
                notes.append("This size is not measured: MLX's peak counter was already higher.")
            if offloaded := self._offloaded():
                steps = commands.once_offloaded(self._bytes, offload)
            else:
                to_type = commands.commands(self._bytes, fit, chunk, offload)
                steps = advice.choose(self._bytes, options, to_type, can_chunk=bool(chunk))
            return Peak(
                self._bytes,
                self._site,
                held,
                found.temporaries,
                round(min(1.0, total / self._bytes), 3),
                steps,
                self._measured,
                notes,
                fit_bytes=fit.bytes if fit else None,
                fitted=self._fits.record(),
                chunk_bytes=chunk.bytes if chunk else None,
                offloaded=offloaded,
                offload_bytes=offload.bytes if offload else None,
            )

    def final_peak(self) -> Peak | None:
        """Return the highest peak, with the budgets that could be met. That takes a while."""
        with lock:
            if not (self._graphs and self._chunk and self._forecast):
                return self.peak()
            # After a run that went over a soft budget, the user needs one that it would meet.
            use, share = self.budget, 1 - WORTHWHILE
            went_over = bool(use and use.soft and use.over_bytes)
            if self._weights_bytes:
                return self.peak(offload=self._forecast.lowest(below=math.inf if went_over else 0))
            below = math.inf if went_over else share * self._bytes
            fit = self._graphs.lowest(below=below, chunk=False)
            if fit and not (went_over and use and use.chunk):
                below = share * fit.bytes
            chunk = self._chunk.lowest(below=below)
            others = [] if self._forecast.is_peak_a_conversion else [fit, chunk]
            best = min([self._bytes, *(each.bytes for each in others if each)])
            return self.peak(fit, chunk, self._forecast.lowest(below=share * best))
