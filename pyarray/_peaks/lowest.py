"""The lowest budgets that `--fit` and `--chunk` would meet on a run.

Every evaluation counts in one of three ways. Its outline is kept, and planned when the report is
made. Or a kept one covers it: that has the same form, and is nowhere smaller. Or it raises a floor
to what it needs with no plan.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from pyarray._base.text import rounded_up
from pyarray._model.interface import Model, Outline, Plan

from .evaluation import Evaluation

# The planner is greedy, so it can do worse on a graph that is a little smaller. A form therefore
# keeps a few of its largest graphs even if one covers the rest, unless planning them would be slow.
_FEW_OF_A_FORM, _FEW_NODES = 4, 50_000
# These bound the memory for a report. A kept node takes about 150 bytes, and a planned one 2,000.
_MOST_KEPT, _MOST_KEPT_NODES, _MOST_PLANNED_NODES = 64, 150_000, 60_000
# What a graph adds to its lowest plan for the smaller ones that it stands for: a share of the rise,
# and if it is cut a few pieces, since a piece can be anywhere from half its limit to all of it.
_MARGIN, _MARGIN_IF_CUT, _MARGIN_PIECES = 1 / 16, 1 / 8, 4
# For scalars, and for buffers from MLX's cache that are a little too large.
_SPARE_SHARE, _SPARE_BYTES = 0.02, 16 << 10


class Lowest(NamedTuple):
    bytes: int
    work: float


def work_ratio(arithmetic: float, extra: float) -> float:
    return round(1 + extra / max(1, arithmetic), 3)


def work_of(plans: list[Plan]) -> float:
    """Return the arithmetic of the plans, as a multiple of what their graphs take with no plan."""
    extra = sum(plan["extra_arithmetic"] for plan in plans)
    return work_ratio(sum(plan["arithmetic"] for plan in plans), extra)


def with_spare(needed: int) -> int:
    """Return a budget to advise: what is needed, with a little to spare, rounded up."""
    return rounded_up(int(needed * (1 + _SPARE_SHARE)) + _SPARE_BYTES)


@dataclass(slots=True, eq=False)
class _Kept:
    outline: Outline
    held: int
    """The most that was active before this evaluation, or before one that it covers."""
    fitted_rise: float
    """The rise of the plan by which it ran, if that plan cut nothing. Otherwise it is infinite."""
    stands_for_others: bool = False

    @property
    def pending_bytes(self) -> int:
        return self.outline["pending_bytes"]


class HighestGraphs:
    def __init__(self, model: Model) -> None:
        self._model, self._floor = model, 0
        self._kept: list[_Kept] = []

    def copy(self) -> "HighestGraphs":
        other = HighestGraphs(self._model)
        other._floor, other._kept = self._floor, [replace(each) for each in self._kept]
        return other

    def add(
        self, evaluation: Evaluation, after: int, changed: Outline | None = None, less: int = 0
    ) -> None:
        """Count an evaluation that has ended. `after` is the memory that was active then.

        A budget may be taken to have `changed` its outline, and to hold so much `less`.
        """
        # A plan knows what its evaluation leaves. The counter can show more: Metal lets go late,
        # and a slice keeps all that it was cut from.
        if not (outline := changed or evaluation.outline):
            self._floor = max(self._floor, after - less if after > evaluation.level else 0)
            return
        plans = [each.plan for each in evaluation.plans]
        is_fitted = len(plans) == 1 and not plans[0]["is_cut"]
        fitted_rise = plans[0]["rise"] if is_fitted else math.inf
        self.add_outline(outline, evaluation.level - less, fitted_rise)

    def add_outline(self, outline: Outline, held: int, fitted_rise: float = math.inf) -> None:
        new = _Kept(outline, held, fitted_rise)
        if self._is_below_the_floor(new):
            return
        if outline["nodes"] > _MOST_PLANNED_NODES:
            return self._raise_the_floor(new)
        alike = [each for each in self._kept if each.outline["form"] == outline["form"]]
        for each in alike:
            if self._covers(each, new) and self._covers(new, each):
                each.held = max(each.held, new.held)
                return
        self._kept.append(new)
        if len(alike) >= _FEW_OF_A_FORM or self._is_full():
            self._merge_one(new, alike, math.inf)
        elif (len(alike) + 1) * outline["nodes"] > _FEW_NODES:
            self._merge_one(new, alike, 0)
        while self._is_full():
            smallest = min(self._kept, key=lambda each: each.held + each.pending_bytes)
            self._kept.remove(smallest)
            self._raise_the_floor(smallest)

    def _covers(self, larger: _Kept, smaller: _Kept) -> bool:
        return self._model.covers(larger.outline, smaller.outline)

    def _merge_one(self, new: _Kept, alike: list[_Kept], most_added: float) -> None:
        """Drop a kept outline in favour of one that covers it, where that overstates least."""
        pairs = [pair for each in alike for pair in ((new, each), (each, new))]
        pairs.sort(key=lambda pair: (max(0, pair[1].held - pair[0].held), pair[1].pending_bytes))
        for larger, smaller in pairs:
            if smaller.held - larger.held <= most_added and self._covers(larger, smaller):
                larger.held, larger.stands_for_others = max(larger.held, smaller.held), True
                self._kept.remove(smaller)
                return

    def _is_full(self) -> bool:
        nodes = sum(each.outline["nodes"] for each in self._kept)
        return len(self._kept) > _MOST_KEPT or nodes > _MOST_KEPT_NODES

    def _is_below_the_floor(self, each: _Kept) -> bool:
        bound = each.outline["bound"]
        return bound is not None and each.held + bound <= self._floor

    def _unplanned(self, each: _Kept) -> int:
        return each.held + self._model.highest_rise(self._model.expand(each.outline))

    def _raise_the_floor(self, each: _Kept) -> None:
        if not self._is_below_the_floor(each):
            needed = min(self._unplanned(each), each.held + each.fitted_rise * (1 + _MARGIN))
            self._floor = max(self._floor, int(needed))

    def _plan(self, each: _Kept, budget: int, *, chunk: bool) -> Plan | None:
        graph = self._model.expand(each.outline)
        if not self._model.can_plan(graph):
            return None
        return self._model.plan(graph, room=budget - each.held, chunk=chunk, for_report=True)

    def _rise_within(self, each: _Kept, budget: int, *, chunk: bool) -> float:
        """Return the rise of a plan within the budget, or else that of the lowest plan."""
        if not (plan := self._plan(each, 0 if each.stands_for_others else budget, chunk=chunk)):
            return math.inf
        rise, share = plan["rise"], _MARGIN_IF_CUT if plan["is_cut"] else _MARGIN
        margin = share * rise + min(rise, _MARGIN_PIECES * plan["finest_piece"])
        return rise + margin * each.stands_for_others

    def unplanned(self) -> int:
        """Return the memory that the whole run needs with no plan."""
        return max([self._floor, *map(self._unplanned, self._kept)])

    def lowest(self, *, below: float, chunk: bool) -> Lowest | None:
        """Return the lowest budget that the whole run would meet, if it is under `below`."""
        highest = sorted(((self._unplanned(e), e) for e in self._kept), key=lambda pair: -pair[0])
        needed = self._floor
        for unplanned, each in highest:
            if needed < min(below, unplanned):
                planned = each.held + self._rise_within(each, needed, chunk=chunk)
                needed = max(needed, int(min(unplanned, planned)))
        # The planner can succeed with some room and fail with more, so each graph is tried again.
        while (budget := with_spare(needed)) < below:
            over = [(unplanned, each) for unplanned, each in highest if unplanned > budget]
            plans = [(u, e.held, p) for u, e in over if (p := self._plan(e, budget, chunk=chunk))]
            needed = max((min(u, held + plan["rise"]) for u, held, plan in plans), default=0)
            if needed <= budget:
                is_of_use = plans or below == math.inf
                return Lowest(budget, work_of([plan for *_, plan in plans])) if is_of_use else None
        return None
