"""Freeing arrays: `free`, `sweep`, and the release that scopes share with them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import compress, repeat
from operator import attrgetter
from typing import Any, NamedTuple

import mlx.core as mx

from pyarray._arrays import births, freed, registry, track
from pyarray._arrays.array import Array
from pyarray._arrays.placeholder import Placeholder, nothing
from pyarray._arrays.wrappers import freed_class
from pyarray._base import events
from pyarray._base.errors import InUseError
from pyarray._base.text import Bytes, dtype_name
from pyarray._base.views import Shown
from pyarray._cpython import heap
from pyarray._cpython.frames import call_site, variables
from pyarray._cpython.locking import lock
from pyarray._holders import threads
from pyarray._holders.walk import arrays_under, is_array, levels

from . import pins
from .overwrite import overwrite
from .references import are_private

_FEW = 100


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
    arrays: list[mx.array],
    cause: freed.Cause,
    *,
    keep: Iterable[object] = (),
    doubts: Mapping[int, str] = {},
    dry_run: bool = False,
) -> SweepResult:
    """Free the arrays that are not pinned, kept, in `doubts` (reasons by id) or in use.

    This takes over the list, since every other one would have to be found and counted.
    """
    with lock, heap.paused():
        _drop_protected(arrays, [*pins.roots(), *keep])
        doubted = tuple(_doubted(arrays, doubts)) if doubts else ()
        if not arrays:
            return SweepResult((), doubted)
        mx.synchronize()
        before, found = mx.get_active_memory(), records(arrays)
        refusals = overwrite(arrays, (), None) if dry_run else _drop_buffers(arrays, found, cause)
        released = 0 if dry_run else max(0, before - mx.get_active_memory())
        return outcome(found, refusals, released, doubted)


def _doubted(arrays: list[mx.array], doubts: Mapping[int, str]) -> list[Swept]:
    """Take the arrays that are in doubt out of the list."""
    found = [array for array in arrays if id(array) in doubts]
    arrays[:] = [array for array in arrays if id(array) not in doubts]
    return [r._replace(reason=doubts[id(a)]) for a, r in zip(found, records(found), strict=True)]


def _drop_protected(arrays: list[mx.array], roots: list[object]) -> None:
    """Leave in the list one of each array that has data and that the roots do not reach."""
    found, ids = dict(zip(map(id, arrays), arrays, strict=True)), set(map(id, roots))
    for key in ids.union(map(id, compress(arrays, map(freed.classes.get, map(type, arrays))))):
        found.pop(key, None)
    arrays[:] = found.values()
    if not arrays or all(map(is_array, roots)):
        return
    left = set(found)
    found.clear()
    for level in () if len(arrays) < _FEW and are_private(arrays, ids) else levels(roots):
        left.difference_update(level)
        if not left:
            break
    arrays[:] = compress(arrays, map(left.__contains__, map(id, arrays)))


class _Records(dict[tuple[Any, ...], Swept]):
    """Unnamed arrays of one shape and dtype share a record."""

    def __missing__(self, key: tuple[Any, ...]) -> Swept:
        dtype, shape = key
        self[key] = Swept(None, dtype_name(dtype), shape, dtype.size * math.prod(shape), None)
        return self[key]


def records(arrays: list[mx.array]) -> list[Swept]:
    found = map(_Records().__getitem__, map(attrgetter("dtype", "shape"), arrays))
    if not any(names := registry.names.get_all(arrays)):
        return list(found)
    return [Swept(name, *r[1:]) if name else r for name, r in zip(names, found, strict=True)]


def outcome(
    found: list[Swept], refusals: Mapping[int, str], released: int, more: tuple[Swept, ...] = ()
) -> SweepResult:
    skipped = (found[i]._replace(reason=refusals[i]) for i in sorted(refusals))
    done = (record for i, record in enumerate(found) if i not in refusals) if refusals else found
    return SweepResult(tuple(done), (*more, *skipped), released)


def _drop_buffers(arrays: list[mx.array], found: list[Swept], cause: freed.Cause) -> dict[int, str]:
    # Any one array of a dtype tells its placeholder, which only a scalar cannot share.
    samples = dict(zip(map(attrgetter("dtype"), found), range(len(arrays)), strict=True))
    dtypes = {name: arrays[i].dtype for name, i in samples.items()}
    shared = {name: nothing((1,), dtype) for name, dtype in dtypes.items()}
    values = [shared[r.dtype] if r.shape else nothing((), dtypes[r.dtype]) for r in found]
    refusals: dict[int, str] | None = None
    try:
        freed.causes.update(zip(map(id, arrays), repeat(cause)))
        refusals = overwrite(arrays, values, list(map(freed_class, map(type, arrays))))
        return refusals
    finally:
        for i in range(len(arrays)) if refusals is None else refusals:
            if not freed.is_freed(arrays[i]):
                freed.causes.pop(id(arrays[i]), None)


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
    with lock:
        pins.refuse_pinned(arrays)
        refusals = shared_with_threads(arrays) or (len(arrays) > 1 and overwrite(arrays, (), None))
        for index, reason in (refusals or _drop_buffers(arrays, records(arrays), cause)).items():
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
