"""Searching for the most tokens or the largest batch that fits. Each try builds a graph."""

import math
from collections.abc import Callable

Cost = Callable[[int], float]
"""The bytes that a number needs, which never fall as it rises. Infinite if nothing is enough."""

# Where a line through two costs keeps missing, the range is halved instead.
_TRIES_ALONG_A_LINE = 4
# mlx-lm's cache grows by this many tokens at a time.
CACHE_GRAIN = 256


def largest(cost: Cost, most: int, memory: int, first: int) -> int:
    """Return the largest number up to `most` whose cost fits, trying `first` first."""
    fits, fails, guess = 0, most + 1, first
    tried: list[tuple[int, float]] = []
    while fails - fits > 1:
        guess = max(fits + 1, min(guess, fails - 1))
        tried.append((guess, cost(guess)))
        fits, fails = (guess, fails) if tried[-1][1] <= memory else (fits, guess)
        if len(tried) == 1:
            guess = 2 * guess if fits else guess // 2
            continue
        (a, at_a), (b, at_b) = tried[-2:]
        slope = (at_b - at_a) / (b - a)
        if 0 < slope < math.inf and len(tried) % (_TRIES_ALONG_A_LINE + 1):
            guess = b + math.floor((memory - at_b) / slope)
        else:
            guess = most if fails > most else (fits + fails) // 2
    return fits


def longest(cost: Cost, most: int, memory: int, step: int, first: int) -> int:
    """Return the most tokens that fit the memory.

    The search goes by whole steps and then by the cache's grain, since the cost rises in stairs.
    """
    # A prompt's last token is a step of its own.
    whole = step * largest(lambda n: cost(n * step + 1), (most - 1) // step, memory, first // step)

    def length(grains: int) -> int:
        return min(whole + grains * CACHE_GRAIN, most)

    grains = math.ceil(min(step, most - whole) / CACHE_GRAIN)
    found = length(largest(lambda n: cost(length(n)), grains, memory, grains))
    return found or largest(cost, min(CACHE_GRAIN - 1, most), memory, 1)
