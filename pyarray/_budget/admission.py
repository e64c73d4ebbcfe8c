"""Deciding, before an evaluation starts, whether and how it can keep within a budget."""

import math
from functools import partial

import mlx.core as mx

from pyarray._holders import in_flight
from pyarray._inspection.sites import running_site
from pyarray._model.interface import Graph, Model, Outline, Plan, Progress
from pyarray._peaks import dead_locals, moment
from pyarray._peaks.evaluation import Evaluation
from pyarray._probe import probe
from pyarray._records.budgets import Limit

from . import offloading, refusals
from .fitting import Fitter
from .overrun import warn
from .pressure import WORTH_A_PLAN, Pressure
from .reservations import Reservation

# A copy into MLX can turn each byte into a float32.
_MOST_WIDENING = 4
_MOST_AXES, _MOST_ITEMSIZE = 32, 8


class Admission:
    """Decides whether each evaluation may start, and has it planned if it would not fit.

    It runs with the probe's hooks on, so that it also admits what a signal's handler evaluates.

    Its methods return False only if the budget is soft and the evaluation would go over `ceiling`,
    the size of a larger budget that is not. That budget then decides.
    """

    def __init__(self, model: Model, limit: Limit, pressure: Pressure) -> None:
        self._model, self.limit, self._pressure = model, limit, pressure
        self._budget = limit.bytes
        self._fitter = Fitter(model, limit.bytes, pressure.evaluators, chunk=limit.chunk)
        self._unknown = set[str]()

    def admit(
        self, evaluation: Evaluation, reservation: Reservation, ceiling: float = math.inf
    ) -> bool:
        """Wait until the evaluation fits beside other threads' work, or raise if it cannot fit.

        An evaluation that needs a plan has already been carried out when this returns.
        """
        allowed = int(min(self._pressure.allowed(), ceiling))
        if evaluation.is_copy:
            copied = _most_copied(evaluation.source)
            if not reservation.begin_beside_others(copied, allowed):
                reservation.begin_alone()
                offloading.evict_to(self._budget - copied)
            return True
        outline = evaluation.read(self._model)
        if outline and (outline["has_weights"] or offloading.is_active()):
            if outline["lacks_weights"] and self._model.offloaded()["weights_bytes"] > self._budget:
                self._model.narrow(evaluation.arrays)
                outline = evaluation.read_again()
            if outline and self._runs_on_kept_weights(evaluation, reservation, outline, allowed):
                return True
            outline = self._bind_weights(evaluation, reservation)
        if not outline:
            return True
        interrupted = self._fitter.unfinished() if self.limit.fit else []
        bound = None if interrupted else outline["bound"]
        if bound is not None and (not bound or reservation.begin_if_free(bound, allowed)):
            return True
        graph = evaluation.graph
        needed = [each for each in interrupted if graph and self._model.shares_work(each, graph)]
        if needed:
            graph = self._after_finishing(needed, evaluation, reservation, ceiling)
        if not graph:
            return True
        self._warn_of_unknown(graph)
        if self.limit.fit and self._model.can_plan(graph):
            if outline["needs_stages"]:
                return self._fit(evaluation, reservation, graph, math.inf, ceiling)
            rise = self._model.highest_rise(graph)
            return self._fits_as_it_is(reservation, rise, allowed) or self._fit(
                evaluation, reservation, graph, rise, ceiling
            )
        rise = self._model.padded_rise(graph, headroom=moment.headroom(), lag="late")
        return self._fits_as_it_is(reservation, rise, allowed) or self._slow_down(
            evaluation, reservation, graph, rise, ceiling
        )

    def _runs_on_kept_weights(
        self, evaluation: Evaluation, reservation: Reservation, outline: Outline, allowed: int
    ) -> bool:
        """Begin an evaluation that fits as it is, if all its weights are in memory."""
        if outline["lacks_weights"] or outline["needs_stages"] or self._fitter.unfinished():
            return False
        if outline["bound"] is None or not reservation.begin_if_free(outline["bound"], allowed):
            graph = evaluation.graph
            assert graph
            self._warn_of_unknown(graph)
            if not reservation.begin_beside_others(self._model.highest_rise(graph), allowed):
                return False
        return not outline["has_weights"] or self._model.bind_kept(outline, evaluation.arrays)

    def _bind_weights(self, evaluation: Evaluation, reservation: Reservation) -> Outline | None:
        """Choose the weights to keep, and return the graph with reads of the others."""
        self._room_once_alone(reservation)
        budget = self._budget - self._fitter.error
        if needed := self._model.bind(evaluation.arrays, budget, self.limit.soft):
            self._make_room_for(needed)
            if self._model.bind(evaluation.arrays, self._budget, False):
                raise refusals.of_a_view(evaluation, self.limit, needed)
        return evaluation.read_again()

    def _warn_of_unknown(self, graph: Graph) -> None:
        if new := [name for name in self._model.unknown(graph) if name not in self._unknown]:
            self._unknown.update(new)
            risk = "each is taken to allocate only its outputs, so the budget may be exceeded"
            warn("pyarray.no_rule", operations=new, site=running_site(), risk=risk)

    def _fits_as_it_is(self, reservation: Reservation, rise: int, allowed: int) -> bool:
        if not rise:
            reservation.end()
        return not rise or reservation.begin_beside_others(rise, allowed)

    def _slow_down(
        self,
        evaluation: Evaluation,
        reservation: Reservation,
        graph: Graph,
        rise: int,
        ceiling: float,
    ) -> bool:
        """Have MLX wait for each of its tasks, which lowers the rise with no plan."""
        least = min(rise, self._model.rise(graph, headroom=0, lag="late"))
        level = self._make_room_for(least)
        is_over = level + least > self._budget
        if is_over and not self.limit.soft:
            raise refusals.without_a_plan(self._model, evaluation, self.limit, graph, least, level)
        if level + least > ceiling:
            return False
        reservation.begin_alone()
        if not is_over or _is_worth_it(level + least, level + rise, ceiling):
            reservation.hold_back()
        return True

    def _fit(
        self,
        evaluation: Evaluation,
        reservation: Reservation,
        graph: Graph,
        rise: float,
        ceiling: float,
    ) -> bool:
        fitter, model = self._fitter, self._model
        if self._room_once_alone(reservation) >= rise:
            return True
        rest = fitter.evaluate(evaluation, reservation, graph)
        if rest and (interrupted := fitter.unfinished()):  # Their temporaries are in the way.
            rest = self._after_finishing(interrupted, evaluation, reservation, ceiling)
        if rest and self._postpone_dead_locals(evaluation, rest):
            rest = model.read(evaluation.arrays)
            rest = rest and fitter.evaluate(evaluation, reservation, rest)
        if not rest:
            return True
        level = mx.get_active_memory()
        has_evicted = self._make_room_for(model.plan(rest, chunk=fitter.chunk)["rise"]) < level
        if not evaluation.plans and (has_evicted or not self.limit.soft):
            rest = model.read(evaluation.arrays)  # Fewer of its arrays may be held now.
        self._room_once_alone(reservation)
        if not rest or not (rest := fitter.evaluate(evaluation, reservation, rest)):
            return True
        lowest = model.plan(rest, chunk=fitter.chunk)
        if not self.limit.soft:
            raise refusals.with_a_plan(model, evaluation, self.limit, rest, lowest)
        return self._go_over(evaluation, reservation, rest, lowest, ceiling)

    def _postpone_dead_locals(self, evaluation: Evaluation, graph: Graph) -> bool:
        """Leave pending as few arrays of dead locals as make the graph fit, or else come nearest.

        Return whether there were any that are worth it.
        """
        model, level = self._model, mx.get_active_memory()
        outline = self.limit.chunk and not evaluation.plans and model.outline(evaluation.arrays)
        if not (outline and (dead := dead_locals.for_a_budget(model, outline))):
            return False
        room, lowest = self._budget - level, model.plan(graph, chunk=True)["rise"]
        chosen = []
        for count in range(1, len(dead) + 1):
            changed = model.expand(model.as_if_postponed(outline, dead[:count]))
            rise = model.plan(changed, room=room, chunk=True)["rise"]
            if rise <= room or _is_worth_it(level + rise, level + lowest, math.inf):
                chosen, lowest = dead[:count], rise
            if rise <= room:
                break
        if chosen:
            dead_locals.postpone(model, evaluation.arrays, chosen)
        return bool(chosen)

    def _go_over(
        self,
        evaluation: Evaluation,
        reservation: Reservation,
        graph: Graph,
        lowest: Plan,
        ceiling: float,
    ) -> bool:
        level = mx.get_active_memory()
        if level + lowest["rise"] > ceiling:
            return False
        is_unsafe = ceiling < math.inf and level + self._model.highest_rise(graph) > ceiling
        if is_unsafe or _is_worth_it(level + lowest["rise"], level + lowest["plain_rise"], ceiling):
            return not self._fitter.follow(evaluation, reservation, graph, lowest, ceiling)
        return True

    def _after_finishing(
        self,
        plans: list[Progress],
        evaluation: Evaluation,
        reservation: Reservation,
        ceiling: float,
    ) -> Graph | None:
        """Finish interrupted plans, and return the part of the evaluation that is still pending."""
        self._room_once_alone(reservation)
        self._fitter.finish(plans, reservation, ceiling if self.limit.soft else self._budget)
        return self._model.read(evaluation.arrays)

    def _room_once_alone(self, reservation: Reservation) -> int:
        reservation.begin_alone()
        in_flight.wait(self._pressure.evaluators)
        return self._budget - mx.get_active_memory()

    def _make_room_for(self, rise: int) -> int:
        return probe.quietly(partial(self._pressure.make_room_for, rise))


def _is_worth_it(lowered_peak: int, plain_peak: int, ceiling: float) -> bool:
    return lowered_peak <= (1 - WORTH_A_PLAN) * plain_peak or plain_peak > ceiling


def _most_copied(source: object) -> int:
    """Return the most bytes that copying `source` into MLX can take."""
    if hasattr(type(source), "nbytes"):
        return _MOST_WIDENING * int(source.nbytes)  # type: ignore[attr-defined]
    elements = 1
    for _ in range(_MOST_AXES):
        if not (isinstance(source, list | tuple) and source):
            break
        elements, source = elements * len(source), source[0]
    return _MOST_ITEMSIZE * elements
