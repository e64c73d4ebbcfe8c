"""Freeing arrays: `free`, `sweep`, and the release that scopes share with them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from operator import attrgetter

import mlx.core as mx

from pyarray._arrays import freed, track
from pyarray._arrays.array import Array
from pyarray._arrays.dtypes import DTYPES
from pyarray._arrays.overwrite import overwrite
from pyarray._arrays.placeholder import Placeholder, nothings
from pyarray._arrays.wrappers import freed_class
from pyarray._base import events
from pyarray._base.errors import InUseError
from pyarray._cpython import collector
from pyarray._cpython.frames import call_site
from pyarray._cpython.locking import lock
from pyarray._holders import threads
from pyarray._holders.arguments import holders_only
from pyarray._probe import probe

from . import pins
from .leftovers import leftovers
from .result import SweepResult, Swept, level, outcome, records


def _beside_threads(result: SweepResult) -> SweepResult:
    """Mark the result as measured during work in flight, if another thread may be using MLX.

    Outside a scope the probe may not be armed, so it cannot tell.
    """
    return replace(result, in_flight=True) if result.freed and threads.any_busy() else result


def release(
    arrays: list[mx.array],
    cause: freed.Cause,
    *,
    keep: Iterable[object] = (),
    doubts: Mapping[int, str] = {},
    dry_run: bool = False,
) -> SweepResult:
    """Free the arrays that are not pinned, kept, in `doubts` (reasons by id) or in use.

    The list must have each array once. This function empties it, since a second list would make the
    arrays look shared.
    """
    with lock, collector.paused():
        if not freed.classes.keys().isdisjoint(map(type, arrays)):
            arrays[:] = [array for array in arrays if not freed.is_freed(array)]
        arrays[:] = probe.not_under(arrays, [*pins.roots(), *keep])
        doubted = tuple(_doubted(arrays, doubts)) if doubts else ()
        if not arrays:
            return SweepResult((), doubted)
        found = records(arrays)
        if dry_run:
            return outcome(found, overwrite(arrays, None, None), None, doubted)
        before = level()
        return outcome(found, _drop_buffers(arrays, found, cause), before, doubted)


def _doubted(arrays: list[mx.array], doubts: Mapping[int, str]) -> list[Swept]:
    """Take the arrays that are in `doubts` out of the list, and return their records."""
    found = [array for array in arrays if id(array) in doubts]
    arrays[:] = [array for array in arrays if id(array) not in doubts]
    return [r._replace(reason=doubts[id(a)]) for a, r in zip(found, records(found), strict=True)]


def _drop_buffers(
    arrays: list[mx.array], found: list[Swept], cause: freed.Cause, *, all_or_none: bool = False
) -> dict[int, str]:
    dtypes = [DTYPES[name] for name in set(map(attrgetter("dtype"), found))]
    values = probe.quietly(partial(nothings, dtypes, found))
    classes = list(map(freed_class, map(type, arrays)))
    assign = partial(overwrite, arrays, values, classes, dtypes=dtypes, all_or_none=all_or_none)
    refusals = None
    try:
        # First, since another thread may use an array the moment that it is freed.
        freed.causes.update(dict.fromkeys(map(id, arrays), cause))
        refusals = probe.quietly(assign)
        return refusals
    finally:
        for array in () if refusals == {} else arrays:
            if not freed.is_freed(array):
                freed.causes.pop(id(array), None)


def sweep(
    *, keep: object = (), include_untracked: bool = False, dry_run: bool = False
) -> SweepResult:
    """Free every unpinned `Array` made by this thread or by a finished one.

    `keep` is an array or a holder that survives this sweep. `include_untracked` frees plain MLX
    arrays too. `dry_run` frees nothing and reports what would go.
    """
    kept = holders_only([keep], "keep")
    endings = events.begin("sweep", None)
    track.refresh()
    owners = probe.running_owners()
    arrays = _ownerless(owners, include_untracked)
    doubts = _doubts(arrays, owners) if arrays else {}
    for owner in (probe.finished, *reversed(owners)):
        arrays += owner.arrays(True)
    cause = freed.Cause(
        f"was freed by the sweep at {call_site()}",
        "To use it afterwards, pin it or what holds it, or pass it to sweep(keep=...).",
    )
    result = release(arrays, cause, keep=kept, doubts=doubts, dry_run=dry_run)
    if not include_untracked:
        result = replace(result, _leftovers=leftovers(kept))
    return (
        replace(result, dry_run=True) if dry_run else events.end(endings, _beside_threads(result))
    )


def _ownerless(owners: list[probe.Owner], include_untracked: bool) -> list[mx.array]:
    """The arrays that nobody asked to track, and that a sweep frees all the same."""
    found: list[mx.array] = []
    for owner in (probe.unowned, *owners):
        found += [array for array in owner.arrays(False) if isinstance(array, Array)]
    if include_untracked:
        found += [a for a in probe.instances(mx.array) if not isinstance(a, Array | Placeholder)]
    return found


def _doubts(ownerless: list[mx.array], running: list[probe.Owner]) -> dict[int, str]:
    """Return by id the reason to spare each array that may be another thread's or scope's."""
    doubts = {}
    if thread := next(iter(threads.using_mlx()), None):
        reason = f"thread {thread!r} may be using MLX, and a plain array has no known owner"
        doubts = dict.fromkeys(map(id, ownerless), reason)
    for scope in probe.open_scopes():
        for array in scope.arrays(False):
            if scope in running:
                doubts.pop(id(array), None)
            else:
                doubts[id(array)] = "it belongs to the open scope of another task or thread"
    return doubts


def free(*objs: object) -> SweepResult:
    """Free the arrays under `objs`, tracked or not. If any is pinned or in use, none is freed."""
    arrays = [a for a in probe.arrays_under(holders_only(objs, "free")) if not freed.is_freed(a)]
    if not arrays:
        return SweepResult()
    cause = freed.Cause(
        f"was freed by free() at {call_site()}",
        "To use it afterwards, free it later, or give it new data with set().",
    )
    with lock:
        pins.refuse_pinned(arrays)
        before, found = level(), records(arrays)
        refusals = shared_with_threads(arrays) or _drop_buffers(
            arrays, found, cause, all_or_none=True
        )
        for index, reason in refusals.items():
            raise InUseError(f"Cannot free {freed.describe(arrays[index])}: {reason}.")
        return _beside_threads(outcome(found, {}, before))


def shared_with_threads(arrays: list[mx.array]) -> dict[int, str]:
    """Return the reason not to free each plain array that another thread can reach, by id.

    That thread's `grad` may be tracing the array.
    """
    plain = [array for array in arrays if not probe.is_tracked(array)]
    for name, frames in threads.using_mlx().items() if plain else ():
        roots = [value for frame in frames for value in probe.variables(frame).values()]
        theirs = {*map(id, plain)} - {*map(id, probe.not_under(plain, roots))}
        for index, array in enumerate(arrays):
            if id(array) in theirs:
                return {index: f"thread {name!r} holds it and may be computing with it"}
    return {}
