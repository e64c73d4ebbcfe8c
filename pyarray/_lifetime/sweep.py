"""Freeing arrays: `free`, `sweep`, and the release that scopes share with them."""

import heapq
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import mlx.core as mx

from pyarray._arrays import freed, registry, track
from pyarray._arrays.array import Array
from pyarray._arrays.graph import buffer_size
from pyarray._arrays.overwrite import overwrite
from pyarray._arrays.placeholder import Placeholder, nothings
from pyarray._arrays.wrappers import freed_class
from pyarray._base import events
from pyarray._base.display import Amount, Folded, Line, Note, Shown, Title
from pyarray._base.dtypes import DTYPES, dtype_name
from pyarray._base.errors import InUseError
from pyarray._base.privacy import unless_redacted
from pyarray._base.text import Bytes, counted, format_shape, size
from pyarray._base.wrapping import fitted
from pyarray._cpython import collector
from pyarray._cpython.frames import call_site
from pyarray._cpython.locking import lock
from pyarray._holders import threads
from pyarray._holders.arguments import holders_only
from pyarray._native import probe
from pyarray._native.model.interface import Model

from . import pins

# Less than this may be only MLX's random state and the scalars in compiled functions.
_LEAST_LEFT = 1024
_ROWS = 40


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
    """The drop in `mx.get_active_memory()` during the call."""
    dry_run: bool = False
    in_flight: bool = False
    """Whether MLX may have been at work, which moves that counter and lets go of inputs late."""
    _verb: str = field(default="freed", compare=False, kw_only=True)
    _plain_bytes: int = field(default=0, compare=False, kw_only=True)

    @property
    def _left(self) -> list[str]:
        if not self._plain_bytes:
            return []
        return [
            f"left: {Bytes(self._plain_bytes)!r} in plain MLX arrays, such as the results of "
            "mlx.nn, or in pending graphs; to free plain arrays, pass include_untracked=True or "
            "pa.track() them"
        ]

    @property
    def _headline(self) -> str:
        verb = f"would be {self._verb}" if self.dry_run else self._verb
        counts = f"{len(self.freed)} {verb}, {len(self.skipped)} skipped"
        if self.dry_run:
            return f"{counts}, {Bytes(sum(array.nbytes for array in self.freed))!r} of elements"
        caveat = ", with work perhaps in flight" if self.in_flight else ""
        return f"{counts}, {Bytes(self.released_bytes)!r} released{caveat}"

    def _lines(self) -> list[Line]:
        lines: list[Line] = [Title(self._headline), *_listed(self.freed)]
        for reason in dict.fromkeys(array.reason for array in self.skipped):
            same = [array for array in self.skipped if array.reason == reason]
            lines += [Note(f"skipped: {reason}"), *_listed(same)]
        return [*lines, *map(Note, self._left)]

    def __repr__(self) -> str:
        lines = "\n  ".join(text for line in self._lines() for text in line.text())
        return fitted(f"<SweepResult: {lines}>")


def _listed(arrays: Sequence[Swept]) -> list[Line]:
    largest = heapq.nlargest(_ROWS, arrays, key=lambda array: array.nbytes)
    lines = [
        Amount(
            size(array.nbytes),
            array.nbytes / (largest[0].nbytes or 1),
            array.name or "unnamed",
            f"{array.dtype} {format_shape(array.shape)}",
        )
        for array in largest
    ]
    which = f", the largest {_ROWS}" if len(arrays) > _ROWS else ""
    return [Folded(counted(len(arrays), "array") + which, lines)] if arrays else []


class Level(NamedTuple):
    active: int
    in_flight: bool


def level() -> Level:
    """Active memory as it is. Freeing never waits for MLX's work."""
    return Level(mx.get_active_memory(), probe.in_flight())


def _beside_threads(result: SweepResult) -> SweepResult:
    """Outside a scope the probe may not be armed, and other threads' work is then a guess."""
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

    Each is listed once. This takes over the list, since another would make its arrays look shared.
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
    """Take the arrays that are in doubt out of the list."""
    found = [array for array in arrays if id(array) in doubts]
    arrays[:] = [array for array in arrays if id(array) not in doubts]
    return [r._replace(reason=doubts[id(a)]) for a, r in zip(found, records(found), strict=True)]


class _Records(dict[tuple[Any, ...], Swept]):
    """Unnamed arrays of one shape and dtype share a record."""

    def __missing__(self, key: tuple[Any, ...]) -> Swept:
        dtype, shape = key
        self[key] = Swept(None, dtype_name(dtype), shape, dtype.size * math.prod(shape), None)
        return self[key]


def records(arrays: list[mx.array], model: Model | None = None) -> list[Swept]:
    """It is quicker with the `model`."""
    known, kind = _Records(), attrgetter("dtype", "shape")
    if model:
        firsts = model.first_alike(arrays)
        found = map({i: known[kind(arrays[i])] for i in set(firsts)}.__getitem__, firsts)
    else:
        found = map(known.__getitem__, map(kind, arrays))
    if not any(names := unless_redacted(registry.names.get_all(arrays), [])):
        return list(found)
    return [Swept(name, *r[1:]) if name else r for name, r in zip(names, found, strict=True)]


def outcome(
    found: list[Swept],
    refusals: Mapping[int, str],
    before: Level | None,
    more: tuple[Swept, ...] = (),
) -> SweepResult:
    released = max(0, before.active - mx.get_active_memory()) if before else 0
    skipped = (found[i]._replace(reason=refusals[i]) for i in sorted(refusals))
    done = (record for i, record in enumerate(found) if i not in refusals) if refusals else found
    return SweepResult(
        tuple(done), (*more, *skipped), released, in_flight=bool(before and before.in_flight)
    )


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
        result = replace(result, _plain_bytes=_plain_bytes(kept))
    return (
        replace(result, dry_run=True) if dry_run else events.end(endings, _beside_threads(result))
    )


def _plain_bytes(kept: list[object]) -> int:
    """The active memory that no tracked, pinned or kept array accounts for, if it is of note."""
    if (active := mx.get_active_memory()) < _LEAST_LEFT:
        return 0
    with lock:
        known = probe.arrays_under([*pins.roots(), *kept])
        known += [array for array in probe.recorded() if isinstance(array, Array) and array.valid]
        left = active - mx.get_array_buffer_size([array for array in known if buffer_size(array)])
    return left if left >= _LEAST_LEFT else 0


def _ownerless(owners: list[probe.Owner], include_untracked: bool) -> list[mx.array]:
    """The arrays that nobody asked to track, and that a sweep frees all the same."""
    found: list[mx.array] = []
    for owner in (probe.unowned, *owners):
        found += [array for array in owner.arrays(False) if isinstance(array, Array)]
    if include_untracked:
        found += [a for a in probe.instances(mx.array) if not isinstance(a, Array | Placeholder)]
    return found


def _doubts(ownerless: list[mx.array], running: list[probe.Owner]) -> dict[int, str]:
    """The reason for each of these that may be someone else's, by its id."""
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
    """Plain arrays that another thread can reach. They may be what its `grad` is tracing."""
    plain = [array for array in arrays if not probe.is_tracked(array)]
    for name, frames in threads.using_mlx().items() if plain else ():
        roots = [value for frame in frames for value in probe.variables(frame).values()]
        theirs = {*map(id, plain)} - {*map(id, probe.not_under(plain, roots))}
        for index, array in enumerate(arrays):
            if id(array) in theirs:
                return {index: f"thread {name!r} holds it and may be computing with it"}
    return {}
