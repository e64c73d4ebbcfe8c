"""The error for an evaluation that a strict budget refuses, with the ways out."""

from functools import partial

import mlx.core as mx

from pyarray._arrays.live import everything
from pyarray._base.display import as_text
from pyarray._base.paths import spelled, without_keys
from pyarray._base.text import format_bytes
from pyarray._cpython.locking import lock
from pyarray._holders.namer import holder_of
from pyarray._inspection.sites import running_site
from pyarray._model.interface import Graph, Model, Plan
from pyarray._peaks import dead_locals, moment
from pyarray._peaks.evaluation import Evaluation
from pyarray._peaks.lowest import with_spare
from pyarray._probe import probe
from pyarray._records.advice import WORTHWHILE
from pyarray._records.budgets import Limit, Refusal
from pyarray._records.peak import MOST_ROWS, temporary_lines

from . import resident
from .overrun import MemoryBudgetError, over_budget

_MOST_NAMES = 3


def without_a_plan(
    model: Model, evaluation: Evaluation, limit: Limit, graph: Graph, rise: int, level: int
) -> MemoryBudgetError:
    advice = "Evaluate in smaller pieces, hold less, or raise the budget."
    made = moment.highest(model, graph, 0, "late").made
    return _error(evaluation, limit, made, rise, level, advice)


def with_a_plan(
    model: Model, evaluation: Evaluation, limit: Limit, graph: Graph, lowest: Plan
) -> MemoryBudgetError:
    """Return the error for a graph that does not fit even with its `lowest` plan."""
    level, rise = mx.get_active_memory(), lowest["rise"]
    planned, least = model.planned(graph, lowest["steps"]), WORTHWHILE * (level + rise)
    enough = format_bytes(with_spare(level + rise))
    advice = f'Hold less, or make its temporaries smaller. It would fit a budget of "{enough}".'
    made = moment.highest(model, planned, 0, "longest").made
    if limit.chunk:
        advice += probe.quietly(partial(_on_variables, model, evaluation, graph, least))
    elif rise - (cut := _rise_with_chunk(model, evaluation, graph)) >= least:
        enough = format_bytes(with_spare(level + cut))
        advice += f" With `chunk`, which can change rounding, it would fit {enough}."
    return _error(evaluation, limit, made, rise, level, advice)


def _on_variables(model: Model, evaluation: Evaluation, graph: Graph, least: float) -> str:
    """Return a sentence on the arrays that `chunk` must make whole only for their holders."""
    asked = set(map(id, evaluation.arrays))
    with lock:
        arrays = [a for a in everything() if a.nbytes >= least and id(a) not in asked]
        roles = model.roles(graph, arrays)
        whole = [array for array, role in zip(arrays, roles, strict=True) if role == "result"]
        whole.sort(key=lambda array: -array.nbytes)
        paths = [holder_of(array, []) for array in whole[:_MOST_NAMES]]
    if not whole:
        return ""
    # A recording stores this sentence as text, where `redact` could not find a key.
    names = dict.fromkeys(f"`{spelled(without_keys(path))}`" for path in paths if path)
    which = " and ".join(names) or "any large one"
    return (
        f" An array that a variable refers to is made whole: `del` {which} before you evaluate, "
        "unless you need it afterwards."
    )


def _rise_with_chunk(model: Model, evaluation: Evaluation, graph: Graph) -> int:
    outline = model.outline(evaluation.arrays)
    if outline and (dead := dead_locals.for_a_budget(model, outline)):
        graph = model.expand(model.as_if_postponed(outline, dead))
    return model.plan(graph, chunk=True)["rise"]


def _error(
    evaluation: Evaluation,
    limit: Limit,
    buffers: list[moment.Buffer],
    rise: int,
    level: int,
    advice: str,
) -> MemoryBudgetError:
    """Return the error, and store the refusal in the evaluation so that a recording finds it."""
    option = "--soft" if limit.fit else "--fit --soft"
    way_on = (
        f"With {option} and no --strict the program goes on, and its report names a budget that "
        "the whole run meets."
    )
    on_weights = probe.quietly(partial(resident.advice, level + rise, evaluation))
    advice = f"{advice} {on_weights}".rstrip()
    made = moment.temporaries(buffers)
    refusal = evaluation.refusal = Refusal(
        running_site(), limit.bytes, level, rise, made[:MOST_ROWS], f"{advice} {way_on}"
    )
    outcome = "It was stopped, and can be resumed" if evaluation.plans else "It was not started"
    problem = f"The evaluation at {refusal.site} {refusal._text}. {outcome}."
    lines = [f"{problem} Its largest temporaries:", as_text(temporary_lines(made))]
    problem = "\n".join([*lines, "The largest holders:"])
    log = not evaluation.may_be_ignored
    return probe.quietly(partial(over_budget, problem, limit.bytes, f"{advice}\n{way_on}", log=log))


def of_a_view(evaluation: Evaluation, limit: Limit, needed: int) -> MemoryBudgetError:
    """Return the error for a weight that NumPy or DLPack wants a view of, and that does not fit."""
    advice = (
        "A view through NumPy or DLPack keeps the whole tensor that it is part of in memory. "
        "Select what you need with mx.take first, or raise the budget."
    )
    return _error(evaluation, limit, [], needed, mx.get_active_memory(), advice)
