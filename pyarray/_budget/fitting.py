"""Evaluating by a plan: in another order, in stages, with work repeated or in pieces."""

import threading
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

import mlx.core as mx

from pyarray._holders import in_flight
from pyarray._model.interface import Graph, Model, Plan, Progress
from pyarray._peaks.evaluation import Evaluation, Followed
from pyarray._probe import probe

from .reservations import Reservation

# Each thread's plans that a signal's handler has paused, or that its error has stopped. The rest of
# such a plan is followed as it was made, since the planner may not find it again.
_unfinished: defaultdict[int, list[Progress]] = defaultdict(list)


class Fitter:
    """Makes plans and follows them. Its caller must hold a reservation that runs alone."""

    def __init__(
        self, model: Model, budget: int, evaluators: Collection[int], *, chunk: bool
    ) -> None:
        self._model, self._budget, self._evaluators = model, budget, evaluators
        self.chunk = chunk
        # By how much plans have been seen to go over. Later ones leave that free, if they can.
        self.error = 0

    def evaluate(
        self, evaluation: Evaluation, reservation: Reservation, graph: Graph
    ) -> Graph | None:
        """Evaluate the graph within the budget, and return any part that did not fit."""
        rest: Graph | None = graph
        while rest:
            level = mx.get_active_memory()
            plan = self._model.plan(rest, room=self._budget - level - self.error, chunk=self.chunk)
            if level + plan["rise"] > self._budget:
                break
            highest = max(self._budget, mx.get_peak_memory())
            rest = self.follow(evaluation, reservation, rest, plan, self._budget)
            if mx.get_peak_memory() > highest:
                self.error += mx.get_peak_memory() - self._budget
        return rest

    def follow(
        self,
        evaluation: Evaluation,
        reservation: Reservation,
        graph: Graph,
        plan: Plan,
        limit: float,
    ) -> Graph | None:
        """Evaluate the graph by the plan.

        If MLX's counters show that the plan would go over `limit`, stop and return what is left.
        """
        level, steps = mx.get_active_memory(), plan["steps"]
        evaluation.plans.append(Followed(graph, plan, level))
        is_tight = level + plan["padded_rise"] > self._budget
        with self._without_cache() if is_tight else nullcontext():
            unfinished = _unfinished[threading.get_ident()]
            progress = self._model.begin_plan(graph, steps, evaluation.arrays, unfinished)
            self._run_stages(progress, reservation, limit)
        return self._model.rest_of(graph, steps, evaluation.arrays)

    def unfinished(self) -> list[Progress]:
        """Return this thread's plans that were interrupted, and whose results are still needed."""
        if plans := _unfinished.get(threading.get_ident()):
            plans[:] = [each for each in plans if self._model.rise_ahead(each) is not None]
        return list(plans or ())

    def finish(self, plans: list[Progress], reservation: Reservation, limit: float) -> None:
        with self._without_cache():
            for progress in reversed(plans):
                self._run_stages(progress, reservation, limit)

    def _run_stages(self, progress: Progress, reservation: Reservation, limit: float) -> None:
        highest = max(limit, mx.get_peak_memory())
        evaluate_stage = partial(self._model.evaluate_stage, progress)
        while (ahead := self._model.rise_ahead(progress)) is not None:
            reservation.begin_alone()
            if mx.get_active_memory() + ahead > limit or mx.get_peak_memory() > highest:
                break
            probe.call_as_evaluation(evaluate_stage)
        with suppress(ValueError):  # A handler's evaluation has finished it.
            _unfinished[threading.get_ident()].remove(progress)

    @contextmanager
    def _without_cache(self) -> Iterator[None]:
        """Turn MLX's buffer cache off, since a buffer from it can be larger than was asked for."""
        limit = probe.quietly(partial(mx.set_cache_limit, 0))
        try:
            probe.quietly(mx.clear_cache)
            yield
        finally:
            with in_flight.waited_for(self._evaluators):
                probe.quietly(partial(mx.set_cache_limit, limit))
