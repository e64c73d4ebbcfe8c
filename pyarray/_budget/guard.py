"""A budget that holds. It is checked around each call that makes MLX allocate, on that thread."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Self

import mlx.core as mx

from pyarray._base.errors import BadTypeError, BadValueError
from pyarray._base.logger import emit, get_logger
from pyarray._base.text import size
from pyarray._config import limits, settings
from pyarray._config.config import parse_budget
from pyarray._cpython.locking import lock
from pyarray._inspection.sites import running_site, start_recording
from pyarray._native import probe
from pyarray._native.model import loader
from pyarray._peaks.gauge import Gauge

from . import turns
from .admission import Admission
from .buffer_count import BufferWatch
from .overrun import make_room, over_budget

Evict = Callable[[int], object]

# An overrun is reported again once it has grown by this share of the budget.
_SLACK = 0.05
# A call that adds no more than this may be a handler's clean-up, and not growth.
_SMALL_BYTES = 16 << 10

_armed: list["Guard"] = []
_evaluation = threading.local()


def in_force() -> int:
    """The smallest armed budget, or else the configured one."""
    return min((guard.bytes for guard in _armed), default=0) or settings.current().budget_bytes


def is_overrun(peak: int, limit: int) -> bool:
    return peak > limit + int(limit * _SLACK)


class Guard:
    """What `budget()` returns."""

    def __init__(
        self, limit: int, on_pressure: Evict | None, *, strict: bool, fit: bool, chunk: bool
    ) -> None:
        self.bytes, self._slack = limit, int(limit * _SLACK)
        self._fit, self._chunk = fit or chunk, chunk
        self._model, self._on_pressure = loader.load() if strict or self._fit else None, on_pressure

    def __enter__(self) -> Self:
        if self in _armed:
            raise BadValueError("This budget is already armed. Call budget() again for another.")
        # What is let pass after the first error, and after the latest, so that clean-up can run.
        self._ceiling = self._tolerated = self.bytes
        self._known_peak = self.bytes + self._slack
        self._evaluators = set[int]()
        self._admission = self._model and Admission(
            self._model,
            self.bytes,
            self._evaluators,
            self._evict_to,
            fit=self._fit,
            chunk=self._chunk,
        )
        probe.make_ready()
        get_logger()  # Its imports are better done before memory is short.
        self._check_level(self.bytes)
        _armed.append(self)
        limits.cap(self, self.bytes)
        if self._model:  # To name the lines of temporaries.
            start_recording(self, BufferWatch().on_moment, self._before, _admit)
        else:
            probe.watch(self, callback=BufferWatch().on_moment, before=self._before)
        return self

    def __exit__(self, kind: object, *exc_info: object) -> None:
        probe.unwatch(self)
        _armed.remove(self)
        limits.cap(self, None)
        if kind is None:
            self._check_level(self._tolerated)

    def _before(
        self, arrays: list[mx.array], may_be_ignored: bool
    ) -> Callable[[bool], None] | None:
        # Under the lock, pyarray is halfway through something.
        if lock._is_owned():  # type: ignore[attr-defined]
            return None
        self._evaluators.add(threading.get_ident())
        _evaluation.is_new = True
        # The counter cannot show a peak that is below an earlier one.
        is_blind = not self._model and mx.get_peak_memory() > self._known_peak + self._slack
        gauge = Gauge(loader.load_if_possible() if is_blind else None, arrays)
        return partial(self._after, gauge, may_be_ignored)

    def _after(self, gauge: Gauge, may_be_ignored: bool, succeeded: bool) -> None:
        turns.end()
        if not succeeded:
            return
        peak = gauge.peak_above(self._known_peak)
        is_small = mx.get_active_memory() - gauge.active <= _SMALL_BYTES
        self._check_level(self._tolerated if is_small else self._ceiling, may_be_ignored)
        if peak:
            self._known_peak = peak + self._slack
            facts = {"peak_bytes": peak, "budget_bytes": self.bytes, "site": running_site()}
            with suppress(Exception):
                emit("warning", "pyarray.peak", **facts)

    def _level_after_evicting(self, limit: int, target: int) -> int:
        level = make_room(limit, self._evaluators)
        if level > limit and self._on_pressure:
            self._on_pressure(level - target)
            level = make_room(limit, self._evaluators)
        return level

    def _evict_to(self, level: int) -> int:
        return self._level_after_evicting(level, level)

    def _check_level(self, limit: int, may_be_ignored: bool = False) -> None:
        level = self._level_after_evicting(limit, self.bytes)
        if level <= self.bytes:
            self._ceiling = self._tolerated = self.bytes
        if level <= limit:
            return
        if not may_be_ignored:
            self._tolerated = level + self._slack
            if self._ceiling == self.bytes:  # Or else each failed request would let in one more.
                self._ceiling = self._tolerated
            self._known_peak = max(self._known_peak, self._tolerated)
        raise over_budget(
            f"MLX holds {size(level)}, over the budget of {size(self.bytes)}. Nothing was freed.",
            self.bytes,
            "Hold less, split the work with pa.map_batches, or raise the budget. "
            "`pyarray run` explains growth.",
            log=not may_be_ignored,
        )


def _admit(arrays: list[mx.array], may_be_ignored: bool) -> None:
    """Each strict guard calls this. What the tightest admits is within the others too."""
    strict = [guard for guard in _armed if guard._admission]
    tightest = min(
        strict, key=lambda guard: (guard.bytes, not guard._fit, not guard._chunk), default=None
    )
    if vars(_evaluation).pop("is_new", False) and tightest and tightest._admission:
        turns.end()  # In case an interrupt came between the last one's start and its end.
        tightest._admission.admit(arrays, log=not may_be_ignored)


def budget(
    size: int | str | None = None,
    *,
    strict: bool = False,
    on_pressure: Evict | None = None,
    fit: bool = False,
    chunk: bool = False,
) -> Guard:
    """A `with` block in which a call that leaves MLX's memory over `size` raises.

    With no size, it uses the configured budget. With `strict`, an evaluation that would go over it
    is refused before it starts. With `fit`, it is refused only if no other order and no repeated
    work can keep it within. With `chunk` it may also be computed in pieces, which changes values by
    rounding alone. `on_pressure` is first called with the bytes to give back.
    """
    limit = settings.current().budget_bytes if size is None else parse_budget(size)
    if on_pressure is not None and not callable(on_pressure):
        raise BadTypeError(f"on_pressure must be a function, not a {type(on_pressure).__name__}.")
    probe.check()
    return Guard(limit, on_pressure, strict=strict, fit=fit, chunk=chunk)
