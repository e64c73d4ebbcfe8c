"""Freeing arrays: `free`, `sweep`, and the release that scopes share with them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import mlx.core as mx

from . import births, events, freed, heap, pins, registry, threads, track
from .array import Array
from .errors import InUseError
from .frames import call_site, variables
from .holders import Walk, arrays_under
from .overwrite import overwrite
from .placeholder import Placeholder, no_data
from .text import Bytes, dtype_name
from .views import Shown
from .wrappers import freed_class


class Swept(NamedTuple):
    """An array that a sweep met. `reason` says why it was skipped, if it was."""

    name: str | None
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    reason: str | None


@dataclass(frozen=True)
class SweepResult(Shown):
    """What a sweep or a scope did. Arrays that were pinned or kept are in neither list."""

    freed: tuple[Swept, ...] = ()
    skipped: tuple[Swept, ...] = ()
    released_bytes: int = 0
    """The drop in `mx.get_active_memory()`."""
    dry_run: bool = False

    @property
    def _headline(self) -> str:
        counts = f"{len(self.freed)} {'would be ' * self.dry_run}freed, {len(self.skipped)} skipped"
        if self.dry_run:
            return f"{counts}, {Bytes(sum(array.nbytes for array in self.freed))!r} of elements"
        return f"{counts}, {Bytes(self.released_bytes)!r} released"

    def __repr__(self) -> str:
        reasons = dict.fromkeys(f"\n  skipped: {array.reason}" for array in self.skipped)
        return f"<SweepResult: {self._headline}{''.join(reasons)}>"


def release(
    arrays: Iterable[mx.array],
    cause: freed.Cause,
    *,
    keep: Iterable[object] = (),
    doubts: Mapping[int, str] = {},
    dry_run: bool = False,
) -> SweepResult:
    """Free the arrays that are not pinned, kept, in `doubts` (reasons by id) or in use."""
    found = {id(array): array for array in arrays if type(array) not in freed.classes}
    del arrays
    if not found:
        return SweepResult()
    with registry.lock:
        for key in map(id, Walk().visit([*pins.roots(), *keep])):
            found.pop(key, None)
        skipped = [_record(found.pop(key), doubts[key]) for key in found.keys() & doubts.keys()]
        if not found:
            return SweepResult((), tuple(skipped))
        doomed = list(found.values())
        found.clear()
        mx.synchronize()
        before = mx.get_active_memory()
        refusals = _drop_buffers(doomed, cause, dry_run)
        released = 0 if dry_run else max(0, before - mx.get_active_memory())
    result = outcome(doomed, refusals, released)
    return replace(result, skipped=(*skipped, *result.skipped))


def outcome(arrays: list[mx.array], refusals: Mapping[int, str], released: int) -> SweepResult:
    records = [_record(array, refusals.get(i)) for i, array in enumerate(arrays)]
    done, skipped = (tuple(r for r in records if bool(r.reason) is side) for side in (False, True))
    return SweepResult(done, skipped, released)


def _drop_buffers(arrays: list[mx.array], cause: freed.Cause, dry_run: bool) -> dict[int, str]:
    if dry_run:
        return overwrite(arrays, (), None)
    values = [no_data(array.shape, array.dtype) for array in arrays]
    freed.causes.update(dict.fromkeys(map(id, arrays), cause))
    try:
        return overwrite(arrays, values, list(map(freed_class, map(type, arrays))))
    finally:
        for array in arrays:
            if not freed.is_freed(array):
                freed.causes.pop(id(array), None)


def _record(array: mx.array, reason: str | None) -> Swept:
    name = registry.names.get(array)
    return Swept(name, dtype_name(array.dtype), array.shape, array.nbytes, reason)


def sweep(
    *, keep: object = (), include_untracked: bool = False, dry_run: bool = False
) -> SweepResult:
    """Free every unpinned `Array` made by this thread or by a finished one.

    `keep` is an array or a holder that survives this sweep. `include_untracked` frees plain MLX
    arrays too. `dry_run` frees nothing and reports what would go.
    """
    kept = pins.holders_only([keep], "keep")
    endings = events.begin("sweep", None)
    track.refresh()
    arrays = registry.unowned.arrays()
    if include_untracked:
        arrays += [a for a in heap.instances(mx.array) if not isinstance(a, Array | Placeholder)]
    doubts = _doubts(arrays) if arrays else {}
    for ledger in registry.sweepable():
        arrays += ledger.arrays()
    cause = freed.Cause(
        f"was freed by the sweep at {call_site()}",
        "To use it afterwards, pin it or what holds it, or pass it to sweep(keep=...).",
    )
    result = release(arrays, cause, keep=kept, doubts=doubts, dry_run=dry_run)
    return replace(result, dry_run=True) if dry_run else events.end(endings, result)


def _doubts(ownerless: list[mx.array]) -> dict[int, str]:
    if thread := next(iter(threads.using_mlx()), None):
        reason = f"thread {thread!r} may be using MLX, and a plain array has no known owner"
        return dict.fromkeys(map(id, ownerless), reason)
    running = registry.local.owner.running_scopes()
    scopes = [scope for task in registry.local.owner.scopes.values() for scope in task]
    if epochs := [scope.epoch for scope in scopes if scope not in running]:
        reason = "it was made while another task's scope was open, and may be that task's"
        return dict.fromkeys({*map(id, births.since(min(epochs)))} & {*map(id, ownerless)}, reason)
    return {}


def free(*objs: object) -> None:
    """Free the arrays under `objs`, tracked or not. If any is pinned or in use, none is freed."""
    arrays = [a for a in arrays_under(pins.holders_only(objs, "free")) if not freed.is_freed(a)]
    if not arrays:
        return
    cause = freed.Cause(
        f"was freed by free() at {call_site()}",
        "To use it afterwards, free it later, or give it new data with set().",
    )
    mx.synchronize()
    with registry.lock:
        pins.refuse_pinned(arrays)
        refusals = shared_with_threads(arrays) or (len(arrays) > 1 and overwrite(arrays, (), None))
        for index, reason in (refusals or _drop_buffers(arrays, cause, False)).items():
            raise InUseError(f"Cannot free {freed.describe(arrays[index])}: {reason}.")


def shared_with_threads(arrays: list[mx.array]) -> dict[int, str]:
    """Plain arrays that another thread can reach. They may be what its `grad` is tracing."""
    ownerless = {id(a) for a in registry.unowned.arrays()} | {
        id(a) for a in arrays if type(a) is mx.array
    }
    wanted = {id(array): i for i, array in enumerate(arrays) if id(array) in ownerless}
    for name, frames in threads.using_mlx().items() if wanted else ():
        roots = [value for frame in frames for value in variables(frame).values()]
        for key in wanted.keys() & map(id, arrays_under(roots)):
            return {wanted[key]: f"thread {name!r} holds it and may be computing with it"}
    return {}
