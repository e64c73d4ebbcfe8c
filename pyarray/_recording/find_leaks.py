"""Finding what grows when a step is repeated."""

import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any

import mlx.core as mx

from pyarray._base.errors import BadTypeError, BadValueError
from pyarray._base.paths import spelled, unnamed
from pyarray._diagnosis.judge import judge
from pyarray._diagnosis.report import LeakReport
from pyarray._holders import in_flight, roots
from pyarray._inspection.holder_search import SearchCache
from pyarray._probe import probe
from pyarray._records.recording import RecordingKind
from pyarray._records.sample import Occasion

from .driver import Driver, earlier_cache_limit

Ignore = str | Iterable[object]

UNREAD_GRAPHS = "a pending graph that grows may go unnoticed"

_MOST_SAMPLES = 64
_IGNORED = unnamed("ignored")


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
    exempt = [(_IGNORED, obj) for obj in ignored if not isinstance(obj, str)]
    probe.check()
    in_flight.wait()
    mx.clear_cache()
    driver = Driver(
        RecordingKind.STEPS,
        cache_limit=earlier_cache_limit(may_wait=True),
        first=lambda: exempt + roots.of_callable(step),
    )
    search_cache = SearchCache(driver.sampler.without_arrays, at_once=True, for_any_size=True)
    try:
        driver.watch()
        for _ in range(warmup):
            _call(step)
        for done in range(steps + 1):
            if done:
                _call(step)
            if _is_sampled(done, steps):
                in_flight.wait()
                driver.steps = done
                driver.take_sample(Occasion.STEP, search_cache)
    finally:
        driver.stop()
    probe.check()  # If it was too early for that at the start.
    driver.conclude(driver.peaks.final_peak(), [])
    patterns = [pattern for pattern in ignored if isinstance(pattern, str)]
    return judge(driver.recording, [*patterns, spelled(_IGNORED)])


def _is_sampled(done: int, steps: int) -> bool:
    """Whether to sample after this step. Sampling each of many leaking steps would be quadratic."""
    return (steps - done) % math.ceil(steps / _MOST_SAMPLES) == 0 or not done


def _call(step: Callable[[], Any]) -> None:
    result = step()
    if inspect.iscoroutine(result) or inspect.isgenerator(result):
        result.close()
        raise BadTypeError(
            "step returned a coroutine or generator, so none of its work ran. Wrap it: "
            "lambda: asyncio.run(step()), or lambda: list(step())."
        )
