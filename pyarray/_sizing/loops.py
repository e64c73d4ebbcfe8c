"""Models that loop over their tokens in Python, whose graphs are too large to build whole."""

from collections.abc import Callable

from numpy.polynomial import Polynomial

from pyarray._model.interface import Kind

# A graph of this many nodes is built and replayed in about a fifth of a second.
_AFFORDABLE_NODES = 30_000
# MLX orders a graph this many nodes abreast, so only loops that differ by a multiple run alike.
_WIDTH = 20
# Each length is one more than a multiple, so that no axis of one graph is a multiple of another's.
SHORTEST = _WIDTH + 1


def short_length(nodes_for: Callable[[int], int]) -> int | None:
    """Return a length that is cheap to build and extrapolate from. None if tokens add no nodes."""
    two, three = nodes_for(2), nodes_for(3)
    # A change of method at some length adds nodes too, but only once.
    if three <= two or (each := min(three - two, nodes_for(4) - three)) <= 0:
        return None
    return 1 + _WIDTH * max(1, _AFFORDABLE_NODES // (3 * each * _WIDTH))


def is_affordable(tokens: int, short: int | None) -> bool:
    return short is None or tokens <= 3 * short


def extrapolated(
    highs_for: Callable[[int], dict[Kind, int]], short: int, tokens: int, degree: int
) -> int:
    """Return the peak for this many tokens, extrapolated from short lengths.

    Each kind of operation has its own curve, since the highest now may not be so later.
    """

    def classes(length: int) -> set[int]:
        return {number for number, _, _ in highs_for(length)}

    doubled = [(short - 1) * 2**i + 1 for i in range(degree + 2)]
    changes_method = classes(doubled[0]) != classes(doubled[1])
    lengths = doubled[1:] if changes_method else doubled[:-1]
    highs = [highs_for(length) for length in lengths]
    curves = (
        Polynomial.fit(lengths, [each[kind] for each in highs], degree)
        for kind in set(highs[0]).intersection(*highs)
    )
    return max(*highs[-1].values(), *(round(curve(tokens)) for curve in curves))
