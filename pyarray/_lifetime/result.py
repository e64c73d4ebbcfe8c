"""What a sweep, a scope or a free did, and how that is shown."""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import mlx.core as mx

from pyarray._arrays import registry
from pyarray._arrays.dtypes import dtype_name
from pyarray._base.display import Amount, Folded, Line, Note, Shown, Title
from pyarray._base.privacy import unless_redacted
from pyarray._base.text import Bytes, counted, format_bytes, format_shape
from pyarray._base.wrapping import wrapped
from pyarray._probe import probe

from .leftovers import Leftovers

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
    """Whether MLX may have been at work, which moves its counters and lets go of inputs late."""
    _verb: str = field(default="freed", compare=False, kw_only=True)
    _leftovers: Leftovers | None = field(default=None, compare=False, kw_only=True)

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
        return [*lines, Note(self._leftovers.hint())] if self._leftovers else lines

    def __repr__(self) -> str:
        lines = "\n  ".join(text for line in self._lines() for text in line.text())
        return wrapped(f"<SweepResult: {lines}>")


def _listed(arrays: Sequence[Swept]) -> list[Line]:
    largest = heapq.nlargest(_ROWS, arrays, key=lambda array: array.nbytes)
    lines = [
        Amount(
            format_bytes(array.nbytes),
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
    """Return the active memory now, without waiting for MLX's work. Freeing never waits."""
    return Level(mx.get_active_memory(), probe.in_flight())


class _Records(dict[tuple[Any, ...], Swept]):
    """The record that all unnamed arrays of one dtype and shape share."""

    def __missing__(self, key: tuple[Any, ...]) -> Swept:
        dtype, shape = key
        self[key] = Swept(None, dtype_name(dtype), shape, dtype.size * math.prod(shape), None)
        return self[key]


def records(arrays: list[mx.array]) -> list[Swept]:
    """Return the name, dtype, shape and size of each array."""
    found = map(_Records().__getitem__, map(attrgetter("dtype", "shape"), arrays))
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
