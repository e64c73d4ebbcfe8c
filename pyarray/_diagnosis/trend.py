"""Telling sustained growth from a one-off step, a plateau or noise."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise


def floor(values: Sequence[int]) -> list[int]:
    """At each moment, how much was never given back afterwards."""
    return list(accumulate(reversed(values), min))[::-1]


def rise(values: Sequence[int]) -> int:
    return values[-1] - min(values) if values else 0


def largest_fall(values: Sequence[int]) -> int:
    return max(
        (peak - value for peak, value in zip(accumulate(values, max), values, strict=True)),
        default=0,
    )


def rises(values: Sequence[int]) -> dict[int, int]:
    """By index, each rise that lasted, unless it is under an eighth of the average."""
    kept, total = floor(values), rise(values)
    return {
        i: b - a for i, (a, b) in enumerate(pairwise(kept), 1) if (b - a) * 8 * len(kept) > total
    }


def repeated(values: Sequence[int], least: int, repeats: int) -> int:
    """The growth, if it came `repeats` times and is more than `least` beyond its largest jump."""
    amounts, total = rises(values).values(), rise(values)
    if len(amounts) < repeats:
        return 0
    beyond = total - max(amounts)
    return total if beyond >= least and beyond > 1.5 * largest_fall(values) else 0


def keeps_pace(values: Sequence[int], times: Sequence[float]) -> bool:
    """Whether a quarter of the growth came in the second half of its time.

    Steady growth has half there. A cache that fills with a few sizes in random order has little.
    """
    kept, when = floor(values), list(rises(values))
    if not when:
        return False
    middle = bisect_right(times, (times[when[0] - 1] + times[len(values) - 1]) / 2) - 1
    return 4 * (kept[-1] - kept[min(middle, len(kept) - 1)]) >= rise(values)


def under_noise(values: Sequence[int], least: int) -> int:
    """The growth of the lowest values, for a figure that each step's work also pushes up."""
    values = values[next((i for i, value in enumerate(values) if value), 0) :]
    if len(values) < 10:
        return 0
    lows = [min(values[len(values) * i // 5 : len(values) * (i + 1) // 5]) for i in range(5)]
    steps = [b - a for a, b in pairwise(lows)]
    return lows[-1] - lows[0] if min(steps) > 0 and sum(steps) - max(steps) >= least else 0
