"""Telling sustained growth from a one-off step, a plateau or noise."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

_WAIT_FOR_A_CORE = 0.05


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


def sustained(
    values: Sequence[int], times: Sequence[float], least: int, repeats: int, stepped: bool
) -> int:
    """The growth, if it came `repeats` times and is more than `least` beyond its largest jump.

    `times` may end before `values`: nothing can grow after the program's last use of MLX, so
    the time after that is no plateau. `stepped` values were all taken between steps.
    """
    kept, total = floor(values), rise(values)
    rises = [
        (i, b - a) for i, (a, b) in enumerate(pairwise(kept), 1) if (b - a) * 8 * len(kept) > total
    ]
    if len(rises) < repeats:
        return 0
    beyond = total - max(amount for _, amount in rises)
    if beyond < least or beyond <= 1.5 * largest_fall(values):
        return 0
    when = [times[min(i, len(times) - 1)] for i, _ in rises]
    patience = max(b - a for a, b in pairwise(when)) + 1 if stepped else 2 * (when[-1] - when[0])
    # Where `values` end first, no sample saw a plateau: a short gap may be the scheduler's.
    end = max(times[: len(values)][-1], times[-1] - _WAIT_FOR_A_CORE)
    return total if end - when[-1] <= patience else 0


def under_noise(values: Sequence[int], least: int) -> int:
    """The growth of the lowest values, for a figure that each step's work also pushes up."""
    values = values[next((i for i, value in enumerate(values) if value), 0) :]
    if len(values) < 10:
        return 0
    lows = [min(values[len(values) * i // 5 : len(values) * (i + 1) // 5]) for i in range(5)]
    steps = [b - a for a, b in pairwise(lows)]
    return lows[-1] - lows[0] if min(steps) > 0 and sum(steps) - max(steps) >= least else 0
