"""Finding a program's highest evaluation as it runs, and explaining it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import mlx.core as mx

from pyarray._base.text import format_bytes
from pyarray._cpython.locking import lock
from pyarray._holders.roots import Roots
from pyarray._inspection import loads
from pyarray._inspection.holder_search import SearchCache
from pyarray._inspection.lives import LiveRow, part_of
from pyarray._inspection.sampler import Ended, Sampler
from pyarray._inspection.sites import running_site
from pyarray._inspection.stacks import Stacks
from pyarray._model import loader
from pyarray._model.interface import Graph, Model, Plan
from pyarray._probe import probe
from pyarray._records.advice import WORTHWHILE, Advice
from pyarray._records.budgets import BudgetUse, Refusal
from pyarray._records.peak import (
    MOST_ROWS,
    NEGLIGIBLE,
    Cut,
    Fitted,
    HeldAtPeak,
    Offloaded,
    Peak,
    PeakShares,
    Temporary,
    caveats,
    graph_inputs,
)
from pyarray._records.sums import HolderGroup, by_group

from . import advice, moment
from . import evaluation as evaluations
from .evaluation import Ending, Evaluation, Followed
from .forecast import Before, Forecast, Offload
from .lowest import HighestGraphs, Lowest, work_ratio

# Explaining takes a sample. So a line is explained again only once its peak is 4% higher, and
# by more if there are many arrays to sample.
_GROWTH, _LEAST_GROWTH, _GROWTH_FOR_EACH_ARRAY = 1.04, 8 << 10, 512
_FEW_ARRAYS = 500


class _Explanation(NamedTuple):
    bytes: int
    held: list[LiveRow]
    since: int
    """An array that is an operation's input from this tick on counts as used."""
    inputs: list[HeldAtPeak]
    temporaries: list[Temporary]
    advice: tuple[Advice | None, Advice | None]
    notes: list[str]
    shares: PeakShares

    def covers(self, peak: int) -> bool:
        many = max(0, probe.count_recorded() - _FEW_ARRAYS)
        least = _LEAST_GROWTH + _GROWTH_FOR_EACH_ARRAY * many
        return peak <= max(self.bytes * _GROWTH, self.bytes + least)


@dataclass
class _Fits:
    evaluations: int = 0
    plain_bytes: int = 0
    arithmetic: float = 0
    extra_arithmetic: float = 0
    cuts: dict[tuple[object, ...], Cut] = field(default_factory=dict)
    """The largest cut for each operation and line."""
    named: set[tuple[object, ...]] = field(default_factory=set)
    """The lines and rises of the plans whose cuts are known, since naming those takes a while."""

    def add(self, model: Model, plans: list[Followed]) -> None:
        _, whole, level = plans[0]
        self.evaluations += 1
        self.plain_bytes = max(self.plain_bytes, level + whole["plain_rise"])
        self.arithmetic += whole["arithmetic"]
        for graph, plan, _ in plans:
            self.extra_arithmetic += plan["extra_arithmetic"]
            if plan["is_cut"]:
                self._add_cuts(model, graph, plan)

    def _add_cuts(self, model: Model, graph: Graph, plan: Plan) -> None:
        if (evaluation := (running_site(), plan["plain_rise"], plan["rise"])) in self.named:
            return
        self.named.add(evaluation)
        for cut in moment.cuts(model, graph, plan):
            key = cut.operation, cut.site, cut.module
            self.cuts[key] = max(self.cuts.get(key, cut), cut, key=lambda each: each.bytes)

    def record(self) -> Fitted | None:
        work = work_ratio(self.arithmetic, self.extra_arithmetic)
        cuts = sorted(self.cuts.values(), key=lambda cut: -cut.bytes)[:MOST_ROWS]
        return Fitted(self.evaluations, self.plain_bytes, work, cuts) if self.evaluations else None


class PeakWatch:
    """Watches evaluations and replays a graph only if it may set a new peak."""

    def __init__(self, sampler: Sampler, stacks: Stacks, first: Callable[[], Roots]) -> None:
        self._sampler, self._stacks, self.explanations = sampler, stacks, 0
        self._model, self._first_roots = loader.load_if_possible(), first
        # Not the recorder's own: peaks depend on timing, and its verdicts must not.
        self._search_cache = SearchCache(sampler.without_arrays, at_once=True)
        self._was_refused = False
        self._by_site: dict[str | None, _Explanation] = {}
        self._bytes, self._measured = 0, True
        self._site: str | None = None
        self._start = self._previous = probe.counters()
        self._fits, self._graphs = _Fits(), HighestGraphs(self._model) if self._model else None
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
        if not (self._model and self._forecast):
            return partial(self._after, evaluation, None)
        evaluation.read(self._model)
        if loader.has_stubs and (counters := self._model.offloaded())["is_active"]:
            self._weights_bytes = max(self._weights_bytes, counters["weights_bytes"])
        return partial(self._after, evaluation, self._forecast.before(evaluation))

    def _after(self, evaluation: Evaluation, before: Before | None, succeeded: bool) -> None:
        self._was_refused |= not succeeded
        peak = evaluation.peak_above(self._bytes) if succeeded else None
        with lock:
            self._note_budget(evaluation, succeeded)
            if self._model and self._graphs:
                if not self._weights_bytes:
                    self._graphs.add(evaluation, mx.get_active_memory())
                if succeeded and evaluation.plans:
                    self._fits.add(self._model, evaluation.plans)
            if peak:
                self._note_peak(evaluation, peak)
            if self._forecast:
                self._forecast.add(evaluation, before, self._bytes)
        if not evaluation.is_copy and succeeded and (evaluation.outline or not self._model):
            self._previous = probe.counters()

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
        measured = evaluation.is_measured
        known = {at: each for at, each in self._by_site.items() if each.covers(peak)}
        # A small copy on top of a peak adds nothing to what is known of it.
        site = self._site if self._site in known and evaluation.is_copy else running_site()
        if site not in known:
            known[site] = self._explain(evaluation, peak)
            self.explanations += 1
        self._by_site, self._site, self._bytes, self._measured = known, site, peak, measured

    def _explain(self, evaluation: Evaluation, peak: int) -> _Explanation:
        """Explain a new peak.

        A sample just after the evaluation has the same holders as one before.
        """
        now, model = probe.counters(), self._model
        ended = Ended(model, evaluation.graph)
        sample, rows, *_ = self._sampler.take(self._first_roots(), self._search_cache, after=ended)
        held = [each for each in rows if not each.is_result and each.row.kept_bytes]
        top = moment.NOTHING
        if model and (graph := evaluation.graph_as_run()):
            room = peak - sum(each.row.kept_bytes for each in held)
            top = moment.highest_within(model, graph, evaluation.room, room)
        # On Metal the counter can lag behind what the evaluation has let go of.
        left = sample.totals.active_bytes - (sample.unexplained_bytes if top.on_metal else 0)
        work = advice.Work(
            released=evaluation.level - left,
            gradients=now.gradients - self._previous.gradients,
            trains=now.gradients > self._start.gradients,
        )
        notes = caveats(top.unknown, top.on_metal)
        notes += [] if model else [f"The temporaries are left out. {loader.problem()}"]
        inputs, made = (
            self._stacks.shares((buffer.stack, buffer.bytes) for buffer in buffers)
            for buffers in (top.inputs, top.made)
        )
        return _Explanation(
            peak,
            held,
            # With no graph, nothing says which arrays this evaluation read.
            now.ticks + (not evaluation.is_copy) if model else self._previous.ticks,
            _inputs(top.inputs),
            moment.temporaries(top.made)[:MOST_ROWS],
            (advice.on_evaluation(top, peak, work), advice.on_weights(sample.rows, peak)),
            notes,
            PeakShares([share for each in held for share in each.row.all_shares] + inputs, made),
        )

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
            used, idle = [], []
            for each in found.held:
                # A program that was stopped might have used anything.
                rest = each.unused(0 if self._was_refused else found.since)
                if rest.kept_bytes:
                    idle.append(rest)
                if left := each.row.kept_bytes - rest.kept_bytes:
                    used.append(part_of(each.row, each.row.arrays - rest.arrays, left))
            unused = by_group(idle, beside=used)
            held = found.inputs + [
                HeldAtPeak(row._path, row.arrays, row.bytes, row.site, is_unused)
                for is_unused, groups in ((True, unused), (False, by_group(used)))
                for row in map(HolderGroup.held, groups)
            ]
            held = sorted(held, key=lambda row: -row.bytes)[:MOST_ROWS]
            held_bytes = sum(row.bytes for row in held)
            total = held_bytes + sum(row.bytes for row in found.temporaries)
            notes = found.notes.copy()
            if self._bytes - found.bytes > NEGLIGIBLE * self._bytes:
                notes.append(
                    f"These parts are from when it had reached {format_bytes(found.bytes)}."
                )
            if not self._measured:
                notes.append("This size is not measured: MLX's peak counter was already higher.")
            if offloaded := self._offloaded():
                steps = advice.once_offloaded(self._bytes, offload)
            else:
                lowest = fit, chunk, offload
                steps = advice.choose(self._bytes, held_bytes, unused, used, found.advice, lowest)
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
            if not (self._graphs and self._forecast):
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
            chunk = self._graphs.lowest(below=below, chunk=True)
            others = [] if self._forecast.is_peak_a_conversion else [fit, chunk]
            best = min([self._bytes, *(each.bytes for each in others if each)])
            return self.peak(fit, chunk, self._forecast.lowest(below=share * best))


def _inputs(buffers: list[moment.Buffer]) -> list[HeldAtPeak]:
    """Return the buffers that only the evaluated graph held, as a row for each line."""
    return [
        HeldAtPeak(graph_inputs(site), len(sizes), sum(sizes), site, unused=False)
        for site, sizes in moment.by_site(buffers).items()
    ]
