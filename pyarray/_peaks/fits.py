"""What a budget that fits did in a run: its plans, and the peak of each step."""

import math
from dataclasses import dataclass, field

import mlx.core as mx

from pyarray._inspection.sites import running_site
from pyarray._model.interface import Graph, Model, Plan
from pyarray._records.peak import MOST_ROWS, Cut, Fitted

from . import moment
from .evaluation import Evaluation, Followed
from .lowest import work_ratio

# An evaluation that cannot rise by this share of the budget is no step, and not worth a replay.
_LEAST_STEP = 0.02
# Nor is one that repeats the graph before, at sizes within this factor, as a token does.
_SAME_SIZE = 1.02


@dataclass
class Fits:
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


class StepPeaks:
    """Finds the peak of each evaluation under a budget that fits."""

    def __init__(self) -> None:
        self._modelled = (0, 0), 0
        """The form and the rough size of the latest graph that was replayed, and its rise."""

    def of(self, evaluation: Evaluation) -> int | None:
        limit, outline = evaluation.limit, evaluation.outline
        if not (limit and limit.fit and outline):
            return None
        if evaluation.is_measured:
            return mx.get_peak_memory()
        if evaluation.plans:
            planned = max(level + plan["rise"] for _, plan, level in evaluation.plans)
            return min(planned, evaluation.counter)
        if outline["bound"] is not None and outline["bound"] < _LEAST_STEP * limit.bytes:
            return None
        graph = outline["form"], int(math.log(outline["pending_bytes"] + 1, _SAME_SIZE))
        if graph != self._modelled[0]:
            self._modelled = graph, evaluation.modelled_peak - evaluation.level
        return min(evaluation.level + self._modelled[1], evaluation.counter)
