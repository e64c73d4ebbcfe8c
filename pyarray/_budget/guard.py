"""A budget that holds. It is checked around each call that makes MLX allocate, on that thread."""

import math
import threading
from functools import partial
from typing import Self

import mlx.core as mx

from pyarray._base.errors import BadTypeError, BadValueError
from pyarray._base.logger import get_logger
from pyarray._base.notebook import shell
from pyarray._base.text import format_bytes
from pyarray._config import limits, settings
from pyarray._config.config import is_soft, parse_budget
from pyarray._inspection import loads
from pyarray._inspection.sites import running_site, start_recording
from pyarray._model import loader
from pyarray._peaks import evaluation as evaluations
from pyarray._peaks.evaluation import Ending, Evaluation
from pyarray._probe import probe
from pyarray._records.budgets import Limit

from . import offloading, resident
from .admission import Admission
from .buffer_count import BufferWatch
from .overrun import over_budget, warn
from .pressure import Evict, Pressure
from .reservations import Reservation

# An overrun is reported again once it has grown by the first share of the budget. A soft budget's
# must also have grown by the second share of itself, since it can come to many times the budget.
_SLACK, _SOFT_GROWTH = 0.05, 0.25
# A call that adds no more than this may be a handler's clean-up, and not growth.
_SMALL_BYTES = 16 << 10

_armed: list["Guard"] = []
"""The guards that are in force. The one that decides comes first."""


def in_force() -> int:
    """Return the memory to plan for: the smallest armed budget, or else the configured one."""
    sizes = [guard._pressure.allowed() for guard in _armed]
    return min(sizes, default=0) or settings.current().budget_bytes


def hard_limit() -> int | None:
    """Return the memory above which to raise an error, or None if every armed budget is soft."""
    if not _armed:
        return in_force()
    return min((guard.bytes for guard in _armed if not guard._limit.soft), default=None)


class Guard:
    """The `with` block that `budget()` returns."""

    def __init__(
        self,
        size: int,
        on_pressure: Evict | None,
        *,
        strict: bool,
        fit: bool,
        chunk: bool,
        offload: bool,
        soft: bool,
    ) -> None:
        self.bytes, self._slack, self._on_pressure = size, int(size * _SLACK), on_pressure
        fit = fit or chunk or offload
        self._limit = Limit(size, (strict or fit) and not soft, soft, fit, chunk, offload)
        self._model = loader.load() if strict or fit else None

    def __enter__(self) -> Self:
        if self in _armed:
            raise BadValueError("This budget is already armed. Call budget() again for another.")
        # What is let pass after the first error, and after the latest, so that clean-up can run.
        self._ceiling = self._tolerated = self.bytes
        self._known_peak = self.bytes + (1 if self._limit.soft else self._slack)
        self._pressure = Pressure(self._limit, self._on_pressure)
        self._admission = self._model and Admission(self._model, self._limit, self._pressure)
        probe.make_ready()
        get_logger()  # Its imports are better done before memory is short.
        try:
            self._watch_weights()
            if (level := self._check_level(self.bytes)) >= self._known_peak and self._limit.soft:
                self._warn_of(level)
        except BaseException:
            self._unwatch_weights()
            raise
        _armed.append(self)
        _armed.sort(key=Guard._rank)
        # Over its limit MLX spins while it waits, and a soft budget may well be exceeded.
        if not self._limit.soft:
            limits.cap(self, self.bytes)
        evaluations.watch(self, self._before)
        if self._limit.strict:  # So that a refusal can name the lines of temporaries.
            start_recording(self, BufferWatch().on_moment)
        else:
            probe.watch(self, callback=BufferWatch().on_moment)
        return self

    def __exit__(self, kind: object, *exc_info: object) -> None:
        self._disarm(checks=kind is None)

    def _disarm(self, *, checks: bool) -> None:
        """End the budget. With `checks`, raise if memory is over it now."""
        probe.unwatch(self)
        evaluations.unwatch(self)
        _armed.remove(self)
        limits.cap(self, None)
        try:
            if checks:
                self._check_level(self._tolerated)
        finally:
            self._unwatch_weights()

    def _watch_weights(self) -> None:
        if self._model and self._limit.offload:
            offloading.begin(self, self._model)
        elif self._model:  # So that a refusal or a warning can say what offloading would do.
            loads.watch(self, self._model)

    def _unwatch_weights(self) -> None:
        loads.unwatch(self)
        if self._model and self._limit.offload:
            offloading.end(self, self._model)

    def _rank(self) -> tuple[int, bool, bool, bool]:
        return self.bytes, self._limit.soft, not self._limit.fit, not self._limit.chunk

    def _before(self, evaluation: Evaluation) -> Ending:
        self._pressure.evaluators.add(threading.get_ident())
        if not evaluation.limit or self.bytes < evaluation.limit.bytes:
            evaluation.limit = self._limit
        reservation = None
        if self._model and not evaluation.admit:
            reservation = Reservation(evaluation.call)
            evaluation.admit = partial(_admit, reservation)
        # The counter cannot show a peak that is below an earlier one.
        is_blind = not self._model and mx.get_peak_memory() > self._known_peak + self._slack
        if is_blind and (model := loader.load_if_possible()):
            evaluation.read(model)
        return partial(self._after, evaluation, reservation)

    def _after(
        self, evaluation: Evaluation, reservation: Reservation | None, succeeded: bool
    ) -> None:
        if reservation:
            reservation.end()
        if not succeeded:
            return
        peak = evaluation.peak_above(self._known_peak)
        is_small = mx.get_active_memory() - evaluation.level <= _SMALL_BYTES
        self._check_level(self._tolerated if is_small else self._ceiling, evaluation.may_be_ignored)
        if peak:
            self._warn_of(peak)

    def _warn_of(self, peak: int) -> None:
        growth = int(_SOFT_GROWTH * (peak - self.bytes)) if self._limit.soft else 0
        self._known_peak = peak + max(1, self._slack, growth)
        sizes = {"peak_bytes": peak, "budget_bytes": self.bytes, "over_bytes": peak - self.bytes}
        on_weights = probe.quietly(partial(resident.advice, peak))
        warn(
            "pyarray.peak",
            **sizes,
            site=running_site(),
            **({"fix": on_weights} if on_weights else {}),
        )

    def _check_level(self, limit: int, may_be_ignored: bool = False) -> int:
        """Give back what it can, and return the memory in use. Raise if that is over `limit`."""
        level = self._pressure.relieve(limit)
        if level <= self.bytes:
            self._ceiling = self._tolerated = self.bytes
        if level <= limit or self._limit.soft:
            return level
        if not may_be_ignored:
            self._tolerated = level + self._slack
            if self._ceiling == self.bytes:  # Or else each failed request would let in one more.
                self._ceiling = self._tolerated
            self._known_peak = max(self._known_peak, self._tolerated)
        on_weights = probe.quietly(partial(resident.advice, level))
        watching = "`%%leaks`" if shell() else "`pyarray run`"
        raise over_budget(
            f"MLX holds {format_bytes(level)}, over the budget of {format_bytes(self.bytes)}. "
            "Nothing was freed.",
            self.bytes,
            "Hold less, split the work with pa.map_batches, or raise the budget. With --soft, a "
            f"budget only warns. {watching} explains growth. {on_weights}".rstrip(),
            log=not may_be_ignored,
        )


def _admit(reservation: Reservation, evaluation: Evaluation) -> None:
    """Let the smallest budget admit the evaluation.

    If it is soft, the smallest strict one holds too.
    """
    admissions = [guard._admission for guard in _armed if guard._admission]
    strict = next((each for each in admissions if each.limit.strict), None)
    ceiling = strict.limit.bytes if strict else math.inf
    has_soft = admissions and admissions[0] is not strict
    if not (has_soft and admissions[0].admit(evaluation, reservation, ceiling)) and strict:
        strict.admit(evaluation, reservation)


def budget(
    size: int | str | None = None,
    *,
    strict: bool = False,
    on_pressure: Evict | None = None,
    fit: bool = False,
    chunk: bool = False,
    offload: bool = False,
    soft: bool = False,
) -> Guard:
    """A `with` block in which a call that leaves MLX's memory over `size` raises.

    With no size, it uses the configured budget. With `strict`, an evaluation that would go over it
    is refused before it starts. With `fit`, it is refused only if no other order and no repeated
    work can keep it within. With `chunk` it may also be computed in pieces, which changes values by
    rounding alone. `offload` does all that `fit` does, and leaves the weights that are loaded in
    the block in their files until they are needed. `on_pressure` is first called with the bytes to
    give back.

    With `soft` it never raises: it goes over by as little as it can, and warns. `fit`, `chunk` and
    `offload` with no size are soft, unless `strict` is given.
    """
    plans = fit or chunk or offload
    soft = is_soft(has_size=size is not None, strict=strict, fit=plans, soft=soft)
    limit = settings.applied_or_loaded().budget_bytes if size is None else parse_budget(size)
    if on_pressure is not None and not callable(on_pressure):
        raise BadTypeError(f"on_pressure must be a function, not a {type(on_pressure).__name__}.")
    probe.check()
    return Guard(
        limit, on_pressure, strict=strict, fit=fit, chunk=chunk, offload=offload, soft=soft
    )
