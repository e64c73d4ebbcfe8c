"""Evaluating by a plan: in another order, in stages, with work repeated or in pieces."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import mlx.core as mx

from pyarray._holders import work
from pyarray._native import probe
from pyarray._native.model.interface import Graph, Model
from pyarray._peaks import gauge


class Fitter:
    def __init__(
        self, model: Model, budget: int, evaluators: Collection[int], *, chunk: bool
    ) -> None:
        self._model, self._budget, self._evaluators = model, budget, evaluators
        self.chunk = chunk
        # By how much plans have been seen to go over. Later ones leave that free, if they can.
        self._error = 0

    def evaluate(self, arrays: list[mx.array], graph: Graph) -> Graph | None:
        """Call this with no other evaluation running. Returns what it could not fit, if any."""
        rest: Graph | None = graph
        while rest:
            level = mx.get_active_memory()
            plan = self._model.plan(rest, room=self._budget - level - self._error, chunk=self.chunk)
            if level + plan["rise"] > self._budget:
                break
            gauge.note(gauge.Followed(rest, plan, level))
            highest = max(self._budget, mx.get_peak_memory())
            follow = partial(self._model.follow, rest, plan["steps"], arrays, self._budget)
            is_tight = level + plan["padded_rise"] > self._budget
            with self._without_cache() if is_tight else nullcontext():
                rest = probe.call_as_evaluation(follow)
            if mx.get_peak_memory() > highest:
                self._error += mx.get_peak_memory() - self._budget
        return rest

    @contextmanager
    def _without_cache(self) -> Iterator[None]:
        """A buffer from MLX's cache can be larger than what was asked for."""
        limit = mx.set_cache_limit(0)
        try:
            mx.clear_cache()
            yield
        finally:
            with work.waited_for(self._evaluators):
                mx.set_cache_limit(limit)
