"""Explaining one peak: its parts by holder and role, and what could be done about each."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx

from pyarray._holders.roots import Roots
from pyarray._inspection.holder_search import SearchCache
from pyarray._inspection.lives import LiveRow, caches_in_models, is_in_one_model, part_of
from pyarray._inspection.rows import LiveSample
from pyarray._inspection.sampler import Ended, Sampler
from pyarray._inspection.stacks import Stacks
from pyarray._model import loader
from pyarray._model.interface import Graph, Model
from pyarray._probe import probe
from pyarray._records.peak import (
    MOST_ROWS,
    HeldAtPeak,
    PeakShares,
    Role,
    Temporary,
    caveats,
    graph_inputs,
)
from pyarray._records.sums import HolderGroup, grouped

from . import advice, moment
from .advice import Option
from .evaluation import CallKind, Evaluation
from .moment import Buffer
from .roles import Held, Part, Roles, arrays_of, groups

# An earlier peak of this share of a later one is near it.
_NEAR = 0.9


class Explanation(NamedTuple):
    """What is known of a peak when it happens. It holds no array."""

    bytes: int
    held: list[Held]
    since: int
    """An array that is an operation's input from this tick on counts as used."""
    replaced: list[Part]
    """The old values of the evaluation's results, under the holders of those."""
    results: list[Part]
    inputs: list[HeldAtPeak]
    """The other inputs that only the graph held."""
    temporaries: list[Temporary]
    on_evaluation: list[Option]
    newly_loaded: int
    """The memory that had come since a model last ran. Any older weights may have been used."""
    largest_converted: int
    """The size of the largest weight that is converted, which even a lazy load needs."""
    dropping_from: int
    """Like `since`, for the first evaluation that came near this peak.

    Dropping an array that was used after that would leave that earlier peak as it is.
    """
    notes: list[str]
    shares: PeakShares

    def outcome(self, *, was_refused: bool) -> tuple[list[HeldAtPeak], list[Option]]:
        """Return what was held, largest first, and all the advice. Both depend on later uses."""
        # A program that was stopped might have used anything.
        unused, used = self._by_use(0 if was_refused else self.since)
        used += self.replaced
        rows = self.inputs + _rows(unused, beside=used) + _rows(used)
        converted = sum(row.bytes for row in rows if row.role is Role.LOADING)
        # The advice on other results names their operation, and is in `on_evaluation`.
        results = [part for part in self.results if part.role is not Role.DATA]
        done_with, needed = self._by_use(0 if was_refused else self.dropping_from)
        needed += self.replaced
        # A program that evaluates layer by layer needs the earlier layers again at any next step.
        in_turn = {part.row.key for part in needed + results if _is_needed_at_each_step(part)}
        needed += [part for part in done_with if part.row.key in in_turn]
        done_with = [part for part in done_with if part.row.key not in in_turn]
        options = [
            *advice.on_unused(done_with, needed),
            advice.on_conversion(min(converted, self.newly_loaded) - self.largest_converted),
            *self.on_evaluation,
            *advice.on_parts(needed + results),
        ]
        return sorted(rows, key=lambda row: -row.bytes)[:MOST_ROWS], options

    def _by_use(self, since: int) -> tuple[list[Part], list[Part]]:
        """Split what was held into what nothing read from the tick `since` on, and the rest."""
        in_a_cache = caches_in_models([each.live for each in self.held], since)
        unused, used = list[Part](), list[Part]()
        for live, part, is_converted in self.held:
            row, rest = live.dated(), live.unused(since)
            if row.key in in_a_cache and part.role is Role.WEIGHTS:
                part, rest = Part(row, Role.DATA), part_of(row, 0, 0)
            if rest.kept_bytes and is_converted:
                used.append(Part(rest, Role.LOADING))
            elif rest.kept_bytes:
                unused.append(part._replace(row=rest))
            if left := row.kept_bytes - rest.kept_bytes:
                used.append(part._replace(row=part_of(row, row.arrays - rest.arrays, left)))
        return unused, used


NOTHING = Explanation(0, [], 0, [], [], [], [], [], 0, 0, 0, [], PeakShares([], []))
"""What is known before any peak has been explained."""


def _is_needed_at_each_step(part: Part) -> bool:
    return part.role is Role.CACHE or (part.role is Role.WEIGHTS and is_in_one_model(part.row))


def _rows(parts: list[Part], beside: list[Part] | None = None) -> list[HeldAtPeak]:
    """Return a row for each holder and role. Given the used parts as `beside`, these are unused."""
    return [
        HeldAtPeak(held._path, held.arrays, held.bytes, held.site, beside is not None, role)
        for role in Role
        for held in map(HolderGroup.held, groups(parts, role, beside or ()))
    ]


class Explainer:
    """Explains the peaks of one program. Tell it of each evaluation, with `note`."""

    def __init__(
        self, model: Model | None, sampler: Sampler, stacks: Stacks, first: Callable[[], Roots]
    ) -> None:
        self._model, self._sampler, self._stacks, self._first_roots = model, sampler, stacks, first
        # Not the recorder's own: peaks depend on timing, and its verdicts must not.
        self._search_cache = SearchCache(sampler.without_arrays, at_once=True)
        self._cache_axes: dict[str, int] = {}
        self._previous = probe.counters()
        """The counters after the last evaluation that did work."""
        self._level_in_use = 0
        """The lowest that active memory has been since a model last ran."""
        self._climb: list[tuple[int, int]] = []
        """The explained peaks that are near the latest, each with the tick before its graph."""

    def note(self, evaluation: Evaluation) -> None:
        """Count a call that has succeeded, after any peak of its own has been explained."""
        outline = evaluation.outline
        if outline and outline["has_products"]:
            self._level_in_use = mx.get_active_memory()
        else:
            self._level_in_use = min(self._level_in_use, evaluation.level)
        if not evaluation.is_copy and (outline or not self._model):
            self._previous = probe.counters()

    def explain(self, peak: int, evaluation: Evaluation) -> Explanation:
        """Explain the peak of a call that has just ended.

        A sample just after an evaluation has the same holders as one before. After a copy it looks
        only in the usual places, since a load makes many and has yet to store them.
        """
        if evaluation.is_copy:
            return self._explained(peak, None, self._take(None, self._search_cache.staying_near()))
        return self._explained(peak, evaluation, self._take(evaluation.graph, self._search_cache))

    def explain_copies(self, sample: LiveSample | None = None) -> Explanation:
        """Explain the memory that is active now, as the peak that some copies into MLX have set."""
        sample = sample or self._take(None, self._search_cache)
        return self._explained(sample.sample.totals.active_bytes, None, sample)

    def _take(self, graph: Graph | None, search_cache: SearchCache) -> LiveSample:
        return self._sampler.take(
            self._first_roots(), search_cache, after=Ended(self._model, graph)
        )

    def _explained(
        self, peak: int, evaluation: Evaluation | None, sample: LiveSample
    ) -> Explanation:
        now, model = probe.counters(), self._model
        arrays, outline = arrays_of(sample), evaluation and evaluation.outline
        held_bytes = sum(each.row.kept_bytes for each in sample.live_rows if not each.is_result)
        top = moment.nothing(len(arrays))
        if model and evaluation and (graph := evaluation.graph_as_run()):
            top = moment.highest_within(model, graph, arrays, evaluation.room, peak - held_bytes)
        has_products = bool(outline and outline["has_products"])
        roles = Roles(sample, top, self._cache_axes, has_products=has_products)
        held, (replaced, inputs), (results, made) = roles.held(), roles.inputs(), roles.made()

        level, totals = evaluation.level if evaluation else peak, sample.sample.totals
        # On Metal the counter can lag behind what the evaluation has let go of.
        left = totals.active_bytes - (sample.sample.unexplained_bytes if top.on_metal else 0)
        activations = [buffer for buffer in made if buffer.role is Role.ACTIVATIONS]
        work = advice.Work(
            inputs,
            made,
            roles.of_the_data(made),
            roles.widened_weights(made),
            released=level - left,
            gradients=now.gradients - self._previous.gradients,
            has_checkpoints=top.has_checkpoints,
            trains=top.trains,
            has_a_batch=bool(activations) and roles.has_a_batch(activations, inputs),
        )
        options = advice.on_evaluation(work, peak - held_bytes)
        notes = caveats(top.unknown, top.on_metal)
        # A call that reads or saves its arguments has used them at this tick. `eval` has not.
        since = now.ticks + bool(evaluation and evaluation.kind in (CallKind.EVAL, CallKind.ASYNC))
        if not model:  # With no graph, nothing says which arrays this evaluation read.
            since = self._previous.ticks
            options.append(advice.without_a_graph(peak - held_bytes))
            notes.append(f"The temporaries are left out. {loader.problem()}")
        if not evaluation:
            held = [each._replace(live=self._with_new_as_used(each.live)) for each in held]
        self._climb = [each for each in self._climb if each[0] > _NEAR * peak]
        dropping_from = max(1, self._climb[0][1]) if self._climb else since
        self._climb.append((peak, self._previous.ticks))
        return Explanation(
            peak,
            held,
            since,
            replaced,
            results,
            _graph_inputs(inputs),
            moment.temporaries(made)[:MOST_ROWS],
            options,
            level - self._level_in_use,
            _largest_converted(held, inputs),
            dropping_from,
            notes,
            self._shares(held, top),
        )

    def _with_new_as_used(self, live: LiveRow) -> LiveRow:
        """Return the row with the arrays that are being copied in counted as used."""
        start = self._previous.ticks
        return replace(
            live, lives=[life if life and life.born <= start else None for life in live.lives]
        )

    def _shares(self, held: list[Held], top: moment.Moment) -> PeakShares:
        inputs, made = (
            self._stacks.shares((buffer.stack, buffer.bytes) for buffer in buffers)
            for buffers in (top.inputs, top.made)
        )
        return PeakShares([s for each in held for s in each.live.row.all_shares] + inputs, made)


def _largest_converted(held: list[Held], inputs: list[Buffer]) -> int:
    sizes = [size for each in held if each.is_converted for size in each.live.sizes]
    return max(sizes + [each.bytes for each in inputs if each.role is Role.LOADING], default=0)


def _graph_inputs(buffers: list[Buffer]) -> list[HeldAtPeak]:
    """Return the buffers that only the evaluated graph held, as a row for each role and line."""
    return [
        HeldAtPeak(graph_inputs(site), len(same), sum(b.bytes for b in same), site, False, role)
        for role, of_role in grouped(buffers, lambda buffer: buffer.role).items()
        for site, same in moment.by_site(of_role).items()
    ]
