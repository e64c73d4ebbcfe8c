"""Models that loop over their tokens in Python, whose graphs are too large to build whole."""

from collections.abc import Callable

# A graph of this many nodes is built and replayed in about a fifth of a second.
_AFFORDABLE_NODES = 30_000
# MLX orders a graph this many nodes abreast, so a shorter loop runs in another order.
_WIDTH = 20


def short_length(nodes_for: Callable[[int], int]) -> int | None:
    """The length to extrapolate from, with its double. None if tokens add no nodes."""
    two, three = nodes_for(2), nodes_for(3)
    # A change of method at some length adds nodes too, but only once.
    if three <= two or (each := min(three - two, nodes_for(4) - three)) <= 0:
        return None
    return _WIDTH * max(1, _AFFORDABLE_NODES // (3 * each * _WIDTH))


def is_affordable(tokens: int, short: int | None) -> bool:
    return short is None or tokens <= 3 * short


def extrapolated(highs_for: Callable[[int], dict[str, int]], short: int, tokens: int) -> int:
    """Each class of operation on its own line: the highest now need not be the highest later."""
    first, second = highs_for(short), highs_for(2 * short)
    return max(
        high + max(0, high - first.get(name, high)) * (tokens - 2 * short) // short
        for name, high in second.items()
    )
