"""Pending arrays that only a dead local holds: a variable that its function never reads again.

An evaluation has to make such an array whole, only because the variable refers to it. Under `chunk`
it may stay pending instead, so that it would still be computed if a debugger asked for it.
"""

from types import CodeType
from typing import NamedTuple

import mlx.core as mx

from pyarray._arrays import graph, registry
from pyarray._arrays.live import everything, is_live
from pyarray._arrays.overwrite import any_may_be_viewed
from pyarray._base.text import rounded_up
from pyarray._base.weak import Table
from pyarray._cpython import collector
from pyarray._cpython.liveness import is_read_again
from pyarray._cpython.locking import lock
from pyarray._model.interface import Model, Outline
from pyarray._probe import probe
from pyarray._records.advice import LEAST_SAVING

from .evaluation import Evaluation
from .lowest import HighestGraphs, Lowest, with_spare

# For a report, an array below this share of the peak so far is not worth the checks.
_LEAST_SHARE = 0.05
# A report plans a graph in this many sizes. Any other may not let its array be cut as those do.
_FEW_SIZES = 4

Variable = tuple[CodeType, int, str]
"""A function's code, the instruction that it is at, and the name of one of its variables."""


class _Dead(NamedTuple):
    array: mx.array
    variable: Variable
    saving: int
    """The array's bytes, less those that it would keep alive while pending."""


def _dead(model: Model, outline: Outline, least: float) -> list[_Dead]:
    """Return the outline's arrays of `least` bytes or more that could stay pending, largest first.

    This does not look for views of their inputs.
    """
    found = [
        _Dead(array, (code, offset, name), array.nbytes - kept)
        for array, code, offset, name in probe.lone_variables()
        if is_live(array)
        and array.nbytes >= least
        and graph.buffer_size(array) is None
        and not is_read_again(code, offset, name)
        and (kept := model.kept_if_postponed(outline, array)) is not None
    ]
    return sorted(found, key=lambda each: -each.array.nbytes)


def _has_steady_inputs(array: mx.array) -> bool:
    """Whether no input of a pending array is under a view, through which it could change."""

    def check() -> bool:
        if (inputs := graph.inputs_among(everything(), [array])) is None:
            return False
        inputs[:] = [each for each in inputs if graph.buffer_size(each) is not None]
        return not any_may_be_viewed(inputs)

    with lock, collector.paused():
        return probe.quietly(check)


def for_a_budget(model: Model, outline: Outline) -> list[mx.array]:
    """Return the arrays that an evaluation may leave pending, largest first."""
    dead = _dead(model, outline, LEAST_SAVING)
    return [each.array for each in dead if _has_steady_inputs(each.array)]


def postpone(model: Model, roots: list[mx.array], arrays: list[mx.array]) -> None:
    """Take arrays from `for_a_budget` out of the evaluation of the roots."""
    for array in arrays:
        registry.postponed.set(array, True)
    model.postpone(roots, arrays)


class ChunkForecast:
    """The lowest budget that `chunk` would meet on a run, if it left dead locals pending.

    Until the run has one of those, this goes by the `graphs` that are kept for `fit`.
    """

    def __init__(self, model: Model, graphs: HighestGraphs) -> None:
        self._model, self._for_fit, self._graphs = model, graphs, graphs
        self._is_steady: dict[Variable, bool] = {}
        """Looking for views takes a scan of the heap, so it is done once for each variable."""
        self._savings = Table[int]()
        """The arrays that would have stayed pending, for as long as they live."""
        self._whole_within: dict[Variable, dict[int, int]] = {}
        """For each size of a variable's array, the least memory that had room for it whole."""
        self._beside_them = 0
        """The most that a later evaluation needed while such an array lived, less that array."""

    def before(self, evaluation: Evaluation, peak: int) -> tuple[Outline | None, int]:
        """Return the outline as `chunk` would change it, and how much less would be held."""
        less = 0 if self._graphs is self._for_fit else sum(n for _, n in self._savings.items())
        outline, least = evaluation.outline, max(LEAST_SAVING, _LEAST_SHARE * peak)
        if not outline or outline["pending_bytes"] < least:
            return None, less
        arrays = []
        for array, variable, saving in _dead(self._model, outline, least):
            if variable not in self._is_steady:
                self._is_steady[variable] = _has_steady_inputs(array)
            if self._is_steady[variable]:
                arrays.append(array)
                self._savings.set(array, saving)
                sizes = self._whole_within.setdefault(variable, {})
                whole, size = evaluation.level - less + array.nbytes, rounded_up(saving)
                sizes[size] = min(whole, sizes.get(size, whole))
        if arrays and self._graphs is self._for_fit:
            self._graphs = self._for_fit.copy()
        return self._model.as_if_postponed(outline, arrays) if arrays else None, less

    def add(self, evaluation: Evaluation, after: int, changed: Outline | None, less: int) -> None:
        if self._graphs is not self._for_fit:
            self._graphs.add(evaluation, after, changed, less)
        if less:
            outline = evaluation.outline
            rise = (outline["bound"] or outline["pending_bytes"]) if outline else 0
            self._beside_them = max(self._beside_them, max(after, evaluation.level + rise) - less)

    def lowest(self, *, below: float) -> Lowest | None:
        plain = self._for_fit.lowest(below=below, chunk=True)
        below = plain.bytes if plain else below
        sizes_seen = max(map(len, self._whole_within.values()), default=0)
        found = 0 < sizes_seen <= _FEW_SIZES and self._graphs.lowest(below=below, chunk=True)
        if not found:
            return plain
        # A budget makes an array whole if it has the room, and then holds it at later evaluations.
        budget, previous = found.bytes, 0
        while budget > previous:
            held = sum(
                max((size for size, whole in sizes.items() if whole <= budget), default=0)
                for sizes in self._whole_within.values()
            )
            later = min(found.bytes, with_spare(self._beside_them)) + held
            budget, previous = max(budget, rounded_up(later)), budget
        return found._replace(bytes=budget) if budget < below else plain
