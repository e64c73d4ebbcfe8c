"""Telling sustained growth from a one-off step, a plateau or noise."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise

# A rise this many times smaller than the average is jitter.
_JITTER = 8
# Growth must be this many times the largest fall, or the figure only goes up and down.
_OVER_FALLS = 1.5
# Under noise, the lowest value must rise from each of this many stretches to the next.
_STRETCHES = 5
# Steady growth has half of itself in the second half of its time. A cache that fills with a few
# sizes in random order has less than this.
_LEAST_LATE_SHARE = 1 / 4


def floor(values: Sequence[int]) -> list[int]:
    """Return for each moment the lowest value from then on, which was never given back."""
    return list(accumulate(reversed(values), min))[::-1]


def rise(values: Sequence[int]) -> int:
    return values[-1] - min(values) if values else 0


def largest_fall(values: Sequence[int]) -> int:
    highest = accumulate(values, max)
    return max((peak - value for peak, value in zip(highest, values, strict=True)), default=0)


def rises(values: Sequence[int]) -> dict[int, int]:
    """Return each rise that was never given back, by the index at which it came."""
    kept, total = floor(values), rise(values)
    steps = enumerate((b - a for a, b in pairwise(kept)), 1)
    return {i: step for i, step in steps if step * _JITTER * len(kept) > total}


def repeated(values: Sequence[int], least: int, repeats: int) -> int:
    """Return the growth if it came in `repeats` rises, and is `least` beyond its largest, or 0."""
    amounts, total = rises(values).values(), rise(values)
    if len(amounts) < repeats:
        return 0
    beyond = total - max(amounts)
    return total if beyond >= least and beyond > _OVER_FALLS * largest_fall(values) else 0


def keeps_pace(values: Sequence[int], times: Sequence[float]) -> bool:
    kept, when = floor(values), list(rises(values))
    if not when:
        return False
    middle = bisect_right(times, (times[when[0] - 1] + times[len(values) - 1]) / 2) - 1
    return kept[-1] - kept[min(middle, len(kept) - 1)] >= _LEAST_LATE_SHARE * rise(values)


def under_noise(values: Sequence[int], least: int) -> int:
    """Return the growth of the lowest values, for a figure that each step's work also pushes up."""
    values = values[next((i for i, value in enumerate(values) if value), 0) :]
    if len(values) < 2 * _STRETCHES:
        return 0
    edges = [len(values) * i // _STRETCHES for i in range(_STRETCHES + 1)]
    lows = [min(values[start:end]) for start, end in pairwise(edges)]
    steps = [b - a for a, b in pairwise(lows)]
    return lows[-1] - lows[0] if min(steps) > 0 and sum(steps) - max(steps) >= least else 0
