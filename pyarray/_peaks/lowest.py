"""The lowest budgets that `--fit` and `--chunk` would meet on a run, from its highest graphs.

They are only kept while the program runs, and are planned when the report is made.
"""

import sys
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from pyarray._base.text import rounded_up
from pyarray._cpython import frames
from pyarray._native.model.interface import Graph, Model, Outline, Plan

# A line can have a first step that makes the most, and later ones that hold the most.
_MOST_FOR_A_LINE = 3
# A node takes about 400 bytes. Past either of these, an evaluation counts as it was.
_MOST_NODES, _MOST_LINES = 250_000, 64
_MOST_OUTLINES = 1000
# For scalars, for buffers from MLX's cache that are a little too large, and for graphs not kept.
_SPARE_SHARE, _SPARE_BYTES = 0.02, 16 << 10


class Lowest(NamedTuple):
    bytes: int
    work: float


def work_ratio(arithmetic: float, extra: float) -> float:
    return round(1 + extra / max(1, arithmetic), 3)


def work_of(plans: list[Plan]) -> float:
    """Their arithmetic over their graphs' own."""
    extra = sum(plan["extra_arithmetic"] for plan in plans)
    return work_ratio(sum(plan["arithmetic"] for plan in plans), extra)


def with_spare(needed: int) -> int:
    """A budget to tell the user of."""
    return rounded_up(int(needed * (1 + _SPARE_SHARE)) + _SPARE_BYTES)


@dataclass(slots=True)
class _Evaluation:
    graph: Graph
    nodes: int
    pending_bytes: int
    held: int


class HighestGraphs:
    def __init__(self, model: Model) -> None:
        self._model, self._floor = model, 0
        self._most_held: dict[Outline, int] = {}  # So that a repeated step costs next to nothing.
        self._lines: dict[object, list[_Evaluation]] = {}

    def add(self, graph: Graph | None, before: int, after: int) -> None:
        """Call this on the evaluation's thread, with what was active before and after it."""
        # A plan knows what its evaluation leaves. The counter can show more: Metal lets go late,
        # and a slice keeps all that it was cut from.
        if not graph:
            self._floor = max(self._floor, after if after > before else 0)
            return
        outline = nodes, pending_bytes, kinds = self._model.outline(graph)
        if self._most_held.get(outline, -1) >= before:
            return
        if len(self._most_held) > _MOST_OUTLINES:
            self._most_held.clear()
        self._most_held[outline] = before
        new = _Evaluation(graph, nodes, pending_bytes, before)
        if new.nodes > _MOST_NODES or not self._model.can_plan(graph):
            return self._count_as_it_was(new)
        line = kinds, *[(id(f.f_code), f.f_lasti) for f in frames.stack(sys._getframe())]
        self._lines[line] = _highest([new, *self._lines.get(line, ())])
        self._trim()

    def _all(self) -> list[_Evaluation]:
        return [each for line in self._lines.values() for each in line]

    def _trim(self) -> None:
        while len(self._lines) > _MOST_LINES or sum(e.nodes for e in self._all()) > _MOST_NODES:
            key = min(self._lines, key=lambda key: self._lines[key][0].pending_bytes)
            self._count_as_it_was(self._lines[key].pop())
            if not self._lines[key]:
                del self._lines[key]

    def _unplanned(self, each: _Evaluation) -> int:
        return each.held + self._model.highest_rise(each.graph)

    def _count_as_it_was(self, each: _Evaluation) -> None:
        self._floor = max(self._floor, self._unplanned(each))

    def lowest(self, *, below: float, chunk: bool) -> Lowest | None:
        plan = partial(self._model.plan, chunk=chunk)
        needed, highest = self._floor, [(self._unplanned(each), each) for each in self._all()]
        for unplanned, each in sorted(highest, key=lambda pair: -pair[0]):
            if needed < min(below, unplanned):
                lowest = each.held + plan(each.graph, room=needed - each.held)["rise"]
                needed = max(needed, min(lowest, unplanned))
        if (budget := with_spare(needed)) >= below:
            return None
        over = [each for unplanned, each in highest if unplanned > budget]
        plans = [plan(each.graph, room=budget - each.held) for each in over]
        return Lowest(budget, work_of(plans)) if plans else None


def _highest(evaluations: list[_Evaluation]) -> list[_Evaluation]:
    """Largest graph first, and then only those that held more. Together they stand for all."""
    kept: list[_Evaluation] = []
    for each in sorted(evaluations, key=lambda each: (-each.pending_bytes, -each.held)):
        if not kept or each.held > kept[-1].held:
            kept.append(each)
    if len(kept) > _MOST_FOR_A_LINE:
        nearest = min(range(1, len(kept)), key=lambda i: kept[i].held - kept[i - 1].held)
        kept[nearest - 1].held = kept.pop(nearest).held
    return kept
