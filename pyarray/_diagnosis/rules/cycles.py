"""The rule for `reference_cycle`: arrays that only the garbage collector can free."""

from collections.abc import Iterator
from itertools import pairwise

from pyarray._base.paths import Path
from pyarray._base.text import format_bytes
from pyarray._diagnosis.holder_series import join
from pyarray._diagnosis.report import LeakKind
from pyarray._diagnosis.thresholds import LEAST_BYTES
from pyarray._records.sums import grouped

from .claims import Claim, Unclaimed, blame

# Garbage counts once it has piled up this many times as high as one step makes it.
_PILE = 3


def cycles(unclaimed: Unclaimed) -> Iterator[Claim]:
    """Find cycles that hold arrays.

    Garbage rises and falls with the collector, so what counts is how often and how far it rises.
    """
    garbage = [each for each in unclaimed.holders if each.last[0].is_garbage]
    by_cycle = grouped(garbage, lambda each: _cycle_of(each.last[0].path))
    fix = "break the cycle (a weakref, or a loop for a recursive closure), or gc.collect()"
    for holder in map(join, by_cycle.values()):
        values, arrays = holder["kept_bytes"], holder["arrays"]
        rises = [b - a for a, b in pairwise(arrays) if b > a]
        piles_up = len(rises) > 1 and max(arrays) >= _PILE * min(filter(None, arrays + rises))
        if piles_up and max(holder["nbytes"] + values) >= LEAST_BYTES:
            grown = sum(max(0, b - a) for a, b in pairwise(values))
            detail = f"up to {format_bytes(max(values))} waits for the garbage collector"
            yield blame(LeakKind.REFERENCE_CYCLE, holder, grown, detail, fix)


def _cycle_of(path: Path) -> object:
    """Return what names the cycle at the start of a path: its class, or else its function."""
    if path[0].name:
        return path[0]
    first = next((i for i, step in enumerate(path) if step.function), None)
    return path if first is None else (path[:first], path[first].function)
