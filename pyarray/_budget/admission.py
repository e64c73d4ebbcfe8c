"""Deciding, before an evaluation starts, whether and how it can keep within a strict budget."""

from collections.abc import Callable, Collection
from contextlib import suppress

import mlx.core as mx

from pyarray._base.display import as_text
from pyarray._base.logger import emit
from pyarray._base.text import size
from pyarray._holders import work
from pyarray._inspection.sites import running_site
from pyarray._native.model.interface import Graph, Model
from pyarray._peaks import moment
from pyarray._peaks.advice import WORTHWHILE
from pyarray._peaks.lowest import with_spare
from pyarray._peaks.records import temporary_lines

from . import turns
from .fitting import Fitter
from .overrun import MemoryBudgetError, make_room, over_budget


class Admission:
    """`evict` brings memory down to a level if it can, and returns the level reached."""

    def __init__(
        self,
        model: Model,
        budget: int,
        evaluators: Collection[int],
        evict: Callable[[int], int],
        *,
        fit: bool,
        chunk: bool,
    ) -> None:
        self._model, self._budget = model, budget
        self._evaluators, self._evict = evaluators, evict
        self._fitter = Fitter(model, budget, evaluators, chunk=chunk) if fit else None
        self._unknown = set[str]()

    def admit(self, arrays: list[mx.array], *, log: bool) -> None:
        """Raise unless the evaluation fits. If it needs a plan, it is done when this returns."""
        if not (graph := self._model.read(arrays)):
            return
        self._warn_of_unknown(graph)
        if self._fitter and self._model.can_plan(graph):
            self._fit(self._fitter, arrays, graph, log=log)
        else:
            self._admit_as_it_is(graph, log=log)

    def _warn_of_unknown(self, graph: Graph) -> None:
        if new := [name for name in self._model.unknown(graph) if name not in self._unknown]:
            self._unknown.update(new)
            risk = "each is taken to allocate only its outputs, so the budget may be exceeded"
            with suppress(Exception):
                emit("warning", "pyarray.no_rule", operations=new, site=running_site(), risk=risk)

    def _admit_as_it_is(self, graph: Graph, *, log: bool) -> None:
        """If need be, with MLX waiting for each of its tasks."""
        rise = self._model.rise(graph, headroom=moment.headroom(), lag="longest")
        if not rise or turns.begin_beside_others(rise, self._budget):
            return
        least = min(rise, self._model.rise(graph, headroom=0, lag="longest"))
        level = self._make_room_for(least)
        if level + least > self._budget:
            advice = "Evaluate in smaller pieces, hold less, or raise the budget."
            raise self._refusal(graph, least, level, "It was not started", advice, log=log)
        turns.begin_alone(least)
        turns.hold_back()

    def _fit(self, fitter: Fitter, arrays: list[mx.array], graph: Graph, *, log: bool) -> None:
        rise = self._model.highest_rise(graph)
        if not rise or turns.begin_beside_others(rise, self._budget):
            return
        if self._room_once_alone() >= rise or not (rest := fitter.evaluate(arrays, graph)):
            return
        turns.end()  # What gives memory back may need a thread that waits for its turn.
        self._make_room_for(self._model.plan(rest, chunk=fitter.chunk)["rise"])
        if rest is graph:  # Fewer of its arrays may be held now.
            rest = graph = self._model.read(arrays) or graph
        self._room_once_alone()
        if not (rest := fitter.evaluate(arrays, rest)):
            return
        plan, level = self._model.plan(rest, chunk=fitter.chunk), mx.get_active_memory()
        lowest = self._model.planned(rest, plan["steps"])
        outcome = "It was not started" if rest is graph else "It was stopped, and can be resumed"
        enough = size(with_spare(level + plan["rise"]))
        advice = f'Hold less, or make them smaller. It would fit a budget of "{enough}".'
        least = WORTHWHILE * (level + plan["rise"])
        if fitter.chunk:
            advice += self._on_what_stays_whole(lowest, least)
        elif plan["rise"] - (cut := self._model.plan(rest, chunk=True)["rise"]) >= least:
            enough = size(with_spare(level + cut))
            advice += f" With `chunk`, which can change rounding, it would fit {enough}."
        raise self._refusal(lowest, plan["rise"], level, outcome, advice, log=log)

    def _on_what_stays_whole(self, planned: Graph, least: float) -> str:
        made = moment.highest(self._model, planned, 0, "longest").made
        if not any(buffer.is_result and buffer.bytes >= least for buffer in made):
            return ""
        return (
            " An array that a variable refers to is always made whole: `del` any large one that "
            "you do not need before you evaluate."
        )

    def _room_once_alone(self) -> int:
        turns.begin_alone(self._budget)
        work.wait(self._evaluators)
        return self._budget - mx.get_active_memory()

    def _make_room_for(self, rise: int) -> int:
        if rise > self._budget:  # No eviction could be enough.
            return make_room(self._budget, self._evaluators)
        return self._evict(self._budget - rise)

    def _refusal(
        self, graph: Graph, rise: int, level: int, outcome: str, advice: str, *, log: bool
    ) -> MemoryBudgetError:
        problem = (
            f"The evaluation at {running_site()} needs {size(rise)}, and {size(level)} of the "
            f"budget of {size(self._budget)} is in use. {outcome}. Its largest temporaries:"
        )
        made = moment.temporaries(moment.highest(self._model, graph, 0, "longest").made)
        problem = "\n".join([problem, as_text(temporary_lines(made)), "The largest holders:"])
        return over_budget(problem, self._budget, advice, log=log)
