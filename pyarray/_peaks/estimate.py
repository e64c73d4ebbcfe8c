"""Predicting the memory that an evaluation would take."""

import mlx.core as mx

from pyarray._arrays.graph import read
from pyarray._arrays.live import is_live
from pyarray._base.errors import BadValueError, InUseError
from pyarray._holders.arguments import holders_only
from pyarray._model import loader
from pyarray._model.interface import Graph, Model
from pyarray._probe import probe
from pyarray._probe.probe import is_array
from pyarray._records.peak import Estimate

from . import moment
from .lowest import work_of


def estimate(
    *objs: object, resident: object = (), fit: bool = False, chunk: bool = False
) -> Estimate:
    """Return how far active memory would rise if the arrays under `objs` were evaluated.

    This evaluates nothing. The lazy arrays under `resident`, such as weights not yet loaded, count
    as evaluated first. With `fit` or `chunk`, it is the lowest rise that a budget with that option
    can reach.
    """
    roots, kept = _arrays(objs), _arrays((resident,))
    probe.refuse_freed([obj for obj in objs if is_array(obj)])
    probe.check()
    model = loader.load()
    if (graph := _read(model, roots, kept)) is None:
        return Estimate(0, 0, 0, [], [], "cpu")
    room = moment.headroom()
    top = moment.highest(model, graph, room, "longest")
    if top.has_placeholder:
        raise BadValueError(
            "Cannot estimate this, since MLX could not evaluate it: it depends on a freed array, "
            "or on an argument inside compile or vmap. Estimate the result of such a function."
        )
    rise, work = top.rise, 1.0
    if (fit or chunk) and model.can_plan(graph):
        plan = model.plan(graph, chunk=chunk)
        graph = model.planned(graph, plan["steps"])
        top, rise = moment.highest(model, graph, room), plan["rise"]
        work = work_of([plan])
    least = min(rise, model.rise(graph, headroom=room, lag="none"))
    rules = "metal" if top.on_metal else "cpu"
    rows = moment.temporaries(top.made)
    refused = moment.too_large(top.largest)
    return Estimate(rise, least, top.resident_bytes, rows, top.unknown, rules, work, refused)


def _arrays(objs: tuple[object, ...]) -> list[mx.array]:
    """Return the arrays under `objs` in the order that `mx.eval` would take them."""
    holders = holders_only(objs, "estimate")
    seen, unread = dict[int, object](), holders[::-1]
    while unread:
        if id(obj := unread.pop()) in seen:
            continue
        seen[id(obj)] = obj
        if isinstance(obj, dict):
            unread += reversed(dict.values(obj))
        elif isinstance(obj, list | tuple):
            unread += reversed(obj)
    seen |= {id(array): array for array in probe.arrays_under(holders)}
    return list(filter(is_live, seen.values()))  # type: ignore[arg-type]


def _read(model: Model, roots: list[mx.array], kept: list[mx.array]) -> Graph | None:
    try:
        return read(model, roots, kept)
    except BlockingIOError:
        raise InUseError(
            "Cannot estimate this now: another thread may be evaluating it, since it is not on "
            "this thread's default stream. Estimate it on the thread that built it, or while the "
            "other threads wait."
        ) from None
