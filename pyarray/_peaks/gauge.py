"""How high one evaluation went, with MLX's peak counter left as it is."""

import threading
from typing import NamedTuple

import mlx.core as mx

from pyarray._native.model.interface import Graph, Model, Plan

from .moment import headroom


class Followed(NamedTuple):
    """A plan that a budget put in place of MLX's own evaluation."""

    graph: Graph
    plan: Plan
    level: int
    """What was active at its start."""


# The plans of each thread's latest evaluation. Any after the first is for the rest of it.
_latest = threading.local()


def note(followed: Followed) -> None:
    _latest.plans.append(followed)


class Gauge:
    """Make one just before the evaluation, on its thread."""

    def __init__(self, model: Model | None, arrays: list[mx.array]) -> None:
        self.model = model
        self.graph = model.read(arrays) if model else None
        self.room = headroom() if self.graph else 0
        self.active = mx.get_active_memory()
        self._counter = mx.get_peak_memory()
        _latest.plans = []

    @property
    def plans(self) -> list[Followed]:
        plans: list[Followed] = _latest.plans
        return plans

    @property
    def is_measured(self) -> bool:
        """The counter says nothing of an evaluation that stayed below an earlier one."""
        return mx.get_peak_memory() > self._counter

    def peak_above(self, known: int) -> int | None:
        """The most that was active, if that beats `known`.

        A measured tie wins too: another thread's short evaluation may have seen this one's peak.
        """
        if self.is_measured:
            peak = mx.get_peak_memory()
            return peak if peak >= known else None
        if self._counter <= known:
            return None
        peak = mx.get_active_memory()
        if self.model and (graph := self.graph_as_run()):
            level = self.plans[-1].level if self.plans else self.active
            peak = max(peak, level + self.model.rise(graph, headroom=self.room))
        return min(peak, self._counter) if peak > known else None

    def graph_as_run(self) -> Graph | None:
        if self.model and self.plans:
            graph, plan, _ = self.plans[-1]
            return self.model.planned(graph, plan["steps"])
        return self.graph
