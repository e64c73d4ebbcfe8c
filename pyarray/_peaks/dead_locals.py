"""Pending arrays that only a dead local holds: a variable that its function never reads again.

An evaluation has to make such an array whole, only because the variable refers to it. Under `chunk`
it may stay pending instead, so that it would still be computed if a debugger asked for it.
"""

from functools import partial
from types import CodeType

import mlx.core as mx

from pyarray._arrays import graph, registry
from pyarray._arrays.live import everything, is_live
from pyarray._arrays.overwrite import RANDOM_STATE, overwrite
from pyarray._cpython import collector
from pyarray._cpython.liveness import is_read_again
from pyarray._cpython.locking import lock
from pyarray._model.interface import Model, Outline
from pyarray._probe import probe
from pyarray._records.advice import LEAST_SAVING

# For a report, an array below this share of the peak so far is not worth the checks.
_LEAST_SHARE = 0.05

Variable = tuple[CodeType, int, str]
"""A function's code, the instruction that it is at, and the name of one of its variables."""


def _dead(model: Model, outline: Outline, least: float) -> list[tuple[mx.array, Variable]]:
    """Return the outline's arrays of `least` bytes or more that could stay pending, largest first.

    This does not look for views of their inputs.
    """
    found = [
        (array, (code, offset, name))
        for array, code, offset, name in probe.lone_variables()
        if is_live(array)
        and array.nbytes >= least
        and graph.buffer_size(array) is None
        and not is_read_again(code, offset, name)
        and model.as_if_postponed(outline, [array])
    ]
    return sorted(found, key=lambda each: -each[0].nbytes)


def _has_steady_inputs(array: mx.array) -> bool:
    """Whether no input of a pending array is under a view, through which it could change."""
    with lock, collector.paused():
        inputs = graph.inputs_among(everything(), [array])
        if inputs is None:
            return False
        inputs[:] = [each for each in inputs if graph.buffer_size(each) is not None]
        return set(overwrite(inputs, None, None).values()) <= {RANDOM_STATE}


def for_a_budget(model: Model, outline: Outline) -> list[mx.array]:
    """Return the arrays that an evaluation may leave pending, largest first."""
    dead = _dead(model, outline, LEAST_SAVING)
    return [array for array, _ in dead if probe.quietly(partial(_has_steady_inputs, array))]


def postpone(model: Model, roots: list[mx.array], arrays: list[mx.array]) -> None:
    """Take arrays from `for_a_budget` out of the evaluation of the roots."""
    for array in arrays:
        registry.postponed.set(array, True)
    model.postpone(roots, arrays)


class DeadLocals:
    """Finds what `chunk` would leave pending, for the advice on a run that has no such budget."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._is_steady: dict[Variable, bool] = {}
        """Looking for views takes a scan of the heap, so it is done once for each variable."""

    def without_them(self, outline: Outline, peak: int) -> Outline | None:
        """Return the outline of an evaluation that is about to start, if that would change."""
        if outline["pending_bytes"] < (least := max(LEAST_SAVING, _LEAST_SHARE * peak)):
            return None
        arrays = []
        for array, variable in _dead(self._model, outline, least):
            if variable not in self._is_steady:
                self._is_steady[variable] = probe.quietly(partial(_has_steady_inputs, array))
            arrays += [array] * self._is_steady[variable]
        return self._model.as_if_postponed(outline, arrays) if arrays else None
