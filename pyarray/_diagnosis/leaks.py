"""Finding what grows when a step is repeated."""

import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import mlx.core as mx

from pyarray._base.errors import BadTypeError, BadValueError
from pyarray._holders import roots, work
from pyarray._inspection import sites
from pyarray._inspection.search import Hurry
from pyarray._inspection.stacks import Calls, Stacks
from pyarray._inspection.survey import Surveyor
from pyarray._native import probe
from pyarray._peaks.watch import PeakWatch

from .report import LeakReport
from .timeline import Point, Timeline
from .verdict import diagnose

Ignore = str | Iterable[object]

UNREAD_GRAPHS = "a pending graph that grows may go unnoticed"

_MOST_SAMPLES = 64
_IGNORED = "<ignored>"


def find_leaks(
    step: Callable[[], object], steps: int = 16, warmup: int = 4, *, ignore: Ignore = ()
) -> LeakReport:
    """Call `step()` `warmup` times, then `steps` more, and report what keeps growing.

    `ignore` takes kinds, holder paths and holders that are meant to grow. MLX's buffer cache is
    emptied first, so that the verdict does not depend on what ran before.
    """
    if not callable(step):
        raise BadTypeError(f"step must be a function of no arguments, not a {type(step).__name__}.")
    for name, value, least in (("steps", steps, 3), ("warmup", warmup, 0)):
        if type(value) is not int or value < least:
            raise BadValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    ignored = [ignore] if isinstance(ignore, str) else list(ignore)
    exempt = [(roots.root(_IGNORED), obj) for obj in ignored if not isinstance(obj, str)]
    probe.check()
    work.wait()
    mx.clear_cache()
    stacks = Stacks()
    surveyor, samples = Surveyor(Hurry(set(), for_any_array=True), stacks), []
    peaks = PeakWatch(stacks, lambda: roots.of_callable(step))
    try:
        sites.start_recording(surveyor, None, peaks.before)
        for _ in range(warmup):
            _call(step)
        for done in range(steps + 1):
            probe.log_births(births := list[tuple[int, Calls]]())
            if done:
                _call(step)
            if _is_sampled(done, steps):
                work.wait()
                in_flight = probe.in_flight()
                sample = surveyor.survey(exempt + roots.of_callable(step)).sample
                sample.step, sample.requests = done, sites.requests(births, stacks)
                sample.in_flight = in_flight
                samples.append(sample)
    finally:
        probe.log_births(None)
        probe.unwatch(surveyor)
    probe.check()  # If it was too early for that at the start.
    patterns = [pattern for pattern in ignored if isinstance(pattern, str)]
    timeline = Timeline("steps", [Point(sample.step, sample.totals) for sample in samples])
    report = diagnose(samples, timeline, [*patterns, _IGNORED])
    return replace(
        report, peak=peaks.final_peak(), _peak_shares=peaks.shares(), _calls=stacks.calls
    )


def _is_sampled(done: int, steps: int) -> bool:
    """A sample takes time for each array, so one for each of many leaking steps is quadratic."""
    return (steps - done) % math.ceil(steps / _MOST_SAMPLES) == 0 or not done


def _call(step: Callable[[], Any]) -> None:
    result = step()
    if inspect.iscoroutine(result) or inspect.isgenerator(result):
        result.close()
        raise BadTypeError(
            "step returned a coroutine or generator, so none of its work ran. Wrap it: "
            "lambda: asyncio.run(step()), or lambda: list(step())."
        )
