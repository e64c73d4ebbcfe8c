"""Keeping weights in their files: what has to happen before a budget looks at an evaluation.

A weight is a *stub*, a pending array that names bytes in a file. This turns what the program
derives from stubs into stubs too, and keeps MLX from evaluating any. `_model/offload/` does the
rest, when `admission.py` asks it to.
"""

import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import compress

import mlx.core as mx

from pyarray._base.errors import WeightError
from pyarray._inspection import loads
from pyarray._model import loader
from pyarray._model.interface import Model
from pyarray._peaks import evaluation as evaluations
from pyarray._peaks.evaluation import CallKind, Ending, Evaluation
from pyarray._probe import probe

from . import saving

_budgets = set[object]()
_twins = set[int]()
"""The ids of the arrays that are being evaluated in order to become weights."""
_withdrawn = 0
"""How many failed reads have had their results withdrawn."""
held_at_start = copied_bytes = 0
"""What was active when offloading began, and what has been copied into MLX since."""


def is_active() -> bool:
    return bool(_budgets)


def begin(budget: object, model: Model) -> None:
    global held_at_start, copied_bytes
    if not _budgets:
        held_at_start, copied_bytes = mx.get_active_memory() - model.resident_weights(), 0
    _budgets.add(budget)
    loader.has_stubs = True
    model.set_offloading(True, os.fsencode(tempfile.gettempdir()))
    loads.watch(budget, model, offload=True)
    evaluations.watch(_before, partial(_before, model), first=True)
    saving.begin(model)


def end(budget: object, model: Model) -> None:
    _budgets.discard(budget)
    if not _budgets:
        evaluations.unwatch(_before)
        model.set_offloading(False)
        _raise_if_reads_failed(model, _withdrawn)


def evict_to(limit: int) -> None:
    """Drop kept weights until MLX's active memory is within the limit, or none are left."""
    if _budgets:
        loader.load().evict_to(limit)


def _before(model: Model, evaluation: Evaluation) -> Ending:
    global copied_bytes
    if evaluation.is_copy:
        copied_bytes += getattr(evaluation.source, "nbytes", 0)
    _raise_if_reads_failed(model, known := _withdrawn)
    outline = evaluation.read(model)
    if outline and outline["has_weights"] and id(evaluation.arrays[0]) not in _twins:
        while outline and (ready := _fold(model, evaluation)) is not None:
            while ready:
                _compute(model, ready.pop())
            outline = evaluation.read_again(after_other_calls=True)
        _spare_stubs(model, evaluation)
    return lambda succeeded: _raise_if_reads_failed(model, known)


def _raise_if_reads_failed(model: Model, known: int) -> None:
    """Raise if more reads than `known` have failed on a stream. The call may depend on any."""
    global _withdrawn
    count, message = model.failed_reads()
    if count > known:
        with suppress(BlockingIOError):  # The thread that is evaluating will come here too.
            probe.call_unless_evaluating(model.withdraw_failed)
            _withdrawn = count
        raise WeightError(message)


def _fold(model: Model, evaluation: Evaluation) -> list[mx.array] | None:
    assert evaluation.outline
    return probe.quietly(partial(model.fold_held, evaluation.outline, evaluation.arrays))


def _compute(model: Model, derived: mx.array) -> None:
    """Make a weight of a derived array.

    A twin is evaluated in its place, so the array itself never has data that it could lose.
    """
    if twins := probe.quietly(partial(model.twins_of, derived)):
        try:
            _twins.add(id(twins[0]))
            mx.eval(twins)
        finally:
            _twins.discard(id(twins[0]))
        model.adopt(derived, twins)


def _spare_stubs(model: Model, evaluation: Evaluation) -> None:
    """Have the call leave stubs pending, unless the program gets a view of their memory."""
    stubs = list(compress(evaluation.arrays, model.are_stubs(evaluation.arrays)))
    if not stubs or evaluation.kind in (CallKind.BUFFER, CallKind.VIEW):
        return
    model.check_stubs(stubs)
    instead: dict[int, mx.array | None] = dict.fromkeys(map(id, stubs))
    if evaluation.kind == CallKind.READ:
        instead = {id(stub): probe.quietly(partial(model.stand_in, stub)) for stub in stubs}
    evaluation.replace_arguments = partial(_replaced, instead)
    arrays = (instead.get(id(array), array) for array in evaluation.arrays)
    evaluation.arrays = [array for array in arrays if array is not None]
    evaluation.read_again()


def _replaced(instead: Mapping[int, object], tree: object) -> object:
    if isinstance(tree, dict):
        return {key: _replaced(instead, value) for key, value in dict.items(tree)}
    if isinstance(tree, list | tuple):
        items = [_replaced(instead, item) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return instead.get(id(tree), tree)
