"""Finding memory that was never used again, while the program went on or after an unload."""

import sys
from dataclasses import dataclass

import mlx.core as mx

from pyarray._base.paths import Via
from pyarray._base.sources import is_ours, is_plumbing, is_users
from pyarray._cpython import frames
from pyarray._inspection.lives import LiveRow, caches_in_models
from pyarray._probe import probe
from pyarray._records.sample import Occasion, Row, Sample
from pyarray._records.sums import HolderGroup, Idle, by_group, grouped

LEAST_BYTES = 1 << 20
# Active memory is at another level if it differs by this share, and by `LEAST_BYTES`.
_OTHER_LEVEL = 0.1
# The program went on if this share of its rounds of work came afterwards, and at least this many.
_WENT_ON_SHARE, _WENT_ON_ROUNDS = 1 / 3, 8

# By the last holder of these kinds that the path to the arrays crosses.
_FIXES = {
    Via.FRAME: "finish or close the generator or task that runs {function}(), which is suspended",
    Via.EXCEPTION: "keep the error's text, not the exception: its traceback holds every variable",
    Via.THREAD: "have that thread let go of it, with `del` or by leaving the function",
    Via.VIEW: "drop the NumPy view, or keep a copy of what you need",
    Via.HISTORY: "run `%release`, or `%reset -f out`",
    Via.CYCLE: "call gc.collect(): only a reference cycle holds it",
    Via.UNKNOWN: "look for an extension module that keeps the arrays it is given",
}
_DROP = "drop this reference, with `del` or by assigning None"
_DROP_COMPILED = "drop this compiled function: its traces keep the arrays that they read"


def _is_above(level: int, other: int) -> bool:
    return level - other > max(LEAST_BYTES, _OTHER_LEVEL * level)


@dataclass
class _Line:
    """The calls of `gc.collect` or `mx.clear_cache` that one line of the program made."""

    lowest: int
    highest: int
    tick: int = 0
    """The probe's clock at this line's latest call."""
    familiar: int = 0
    """How many of the calls left memory at a level that an earlier call had left."""
    new: int = 1
    has_risen: bool = False
    """Whether the latest call left more memory than any before it."""

    @property
    def is_routine(self) -> bool:
        """Whether this line is routine and no unload.

        Many programs clear the cache at every step.
        """
        return self.familiar > self.new and not self.has_risen

    def add(self, active: int) -> None:
        self.has_risen = _is_above(active, self.highest)
        is_new = self.has_risen or _is_above(self.lowest, active)
        self.new, self.familiar = self.new + is_new, self.familiar + (not is_new)
        self.lowest, self.highest = min(self.lowest, active), max(self.highest, active)


class Unloads:
    """Tells an attempt to unload from other calls of `gc.collect` and `mx.clear_cache`."""

    def __init__(self) -> None:
        self._lines: dict[tuple[str, int, int], _Line] = {}

    @property
    def last(self) -> int:
        """The tick just after the last attempt to unload, or 0."""
        return max((line.tick for line in self._lines.values() if not line.is_routine), default=0)

    def is_worth_a_sample(self, latest: Sample, *, is_collection: bool) -> bool:
        """Note a call that gives memory back, and return whether to take a sample after it.

        Call this from the probe's callback. `latest` is the last sample.
        """
        active = mx.get_active_memory()
        has_fallen = _is_above(latest.totals.active_bytes, active)
        # The first two are this function and the callback.
        caller = next((f for i, f in enumerate(frames.stack(sys._getframe())) if i == 2), None)
        file = caller.f_code.co_filename if caller else __file__
        # A library that generates text clears the cache as it goes.
        if not caller or is_plumbing(file) or not (is_collection or is_users(file)):
            return has_fallen and not is_ours(file)
        if line := self._lines.get(place := (file, caller.f_lasti, caller.f_lineno)):
            line.add(active)
        else:
            line = self._lines[place] = _Line(active, active)
        line.tick = probe.note_moment()
        return has_fallen or not line.is_routine


def idle(
    latest: Sample, rows: list[LiveRow], samples: list[Sample], rounds: int, unloads: Unloads
) -> list[Idle]:
    """Return the holders of the `latest` sample's arrays that still live, long unused."""
    long_ago = rounds - max(_WENT_ON_ROUNDS, rounds * _WENT_ON_SHARE)
    went_on = max((e.ticks for e in samples if e._rounds <= long_ago), default=0)
    unloaded = unloads.last
    in_a_cache = caches_in_models(rows, max(went_on, unloaded))
    unused, in_use = [], [each.row for each in rows if each.row.key in in_a_cache]
    others = (each for each in rows if each.row.key not in in_a_cache)
    for same in grouped(others, lambda each: each.row.key).values():
        for each, rest in zip(same, _unused(same, went_on, unloaded), strict=True):
            unused += [rest] if rest.kept_bytes else []
            in_use += [each.row] if rest.kept_bytes < each.row.kept_bytes else []
    found = [*map(_with_fix, by_group(unused, beside=in_use))]
    found += _with_no_array(latest, samples, unloaded)
    return sorted((held for held in found if held.bytes >= LEAST_BYTES), key=lambda h: -h.bytes)


def _with_fix(group: HolderGroup) -> Idle:
    held, crossed = group.held(), zip(group.path, group.rows[0].via, strict=False)
    fixes = [_FIXES[via].format(function=step.function) for step, via in crossed if via in _FIXES]
    return Idle(group.path, held.arrays, held.bytes, held.site, fixes[-1] if fixes else _DROP)


def _unused(holder: list[LiveRow], went_on: int, unloaded: int) -> list[Row]:
    row, final = holder[0].row, probe.counters().evaluations
    # NumPy and C code read unseen, and an array from before the recording may not be its business.
    is_seen = {Via.VIEW, Via.UNKNOWN}.isdisjoint(row.via) and (unloaded or holder[0].sampled_lives)
    if went_on > unloaded and is_seen:
        rests = [each.unused(went_on, alive_after=final) for each in holder]
        is_whole = sum(rest.arrays for rest in rests) == sum(each.row.arrays for each in holder)
        # Old entries of a cache are not idle while it gains new ones. Models are.
        if row.is_weights or (is_whole and not row.in_library):
            return rests
    if row.in_library:  # Its caches are its own affair, and so is how it tidies up as it ends.
        unloaded, final = unloaded if row.is_weights else 0, final + 1
    return [each.unused(unloaded, alive_after=final) for each in holder]


def _with_no_array(latest: Sample, samples: list[Sample], unloaded: int) -> list[Idle]:
    """Return idle memory that no array owns.

    A compiled function's traces keep the weights that they read, after their arrays are gone.
    """
    unloads = [sample for sample in samples if sample.occasion == Occasion.UNLOAD]
    if (
        not unloaded
        or not unloads
        or latest.in_flight
        or probe.counters().captures_used >= unloaded
    ):
        return []
    amount = min(latest.unexplained_bytes, unloads[-1].unexplained_bytes)
    capturing = [each for each in latest.compiled if each.captures]
    return [Idle(each._path, 0, amount, each.call, _DROP_COMPILED) for each in capturing[:1]]
