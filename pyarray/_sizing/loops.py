"""Models that loop over their tokens in Python, whose graphs are too large to build whole."""

from collections.abc import Callable

from pyarray._native.model.interface import Kind

# A graph of this many nodes is built and replayed in about a fifth of a second.
_AFFORDABLE_NODES = 30_000
# MLX orders a graph this many nodes abreast, so only loops that differ by a multiple run alike.
_WIDTH = 20
# Each length is one more than a multiple, so that no axis of one graph is a multiple of another's.
SHORTEST = _WIDTH + 1


def short_length(nodes_for: Callable[[int], int]) -> int | None:
    """The shorter length to extrapolate from. None if tokens add no nodes."""
    two, three = nodes_for(2), nodes_for(3)
    # A change of method at some length adds nodes too, but only once.
    if three <= two or (each := min(three - two, nodes_for(4) - three)) <= 0:
        return None
    return 1 + _WIDTH * max(1, _AFFORDABLE_NODES // (3 * each * _WIDTH))


def is_affordable(tokens: int, short: int | None) -> bool:
    return short is None or tokens <= 3 * short


def extrapolated(bytes_for: Callable[[int], int], short: int, tokens: int) -> int:
    """Along the line through two short lengths."""
    longer = _longer(short)
    first, second = bytes_for(short), bytes_for(longer)
    return second + max(0, second - first) * (tokens - longer) // (longer - short)


def extrapolated_peak(highs_for: Callable[[int], dict[Kind, int]], short: int, tokens: int) -> int:
    """Each kind of operation has its own line: the highest now need not be the highest later."""

    def classes(length: int) -> set[int]:
        return {number for number, _, _ in highs_for(length)}

    if classes(short) != classes(_longer(short)):  # A change of method lies between the two.
        short = _longer(short)
    first, second = highs_for(short), highs_for(_longer(short))
    lines = ({short: first.get(kind, high), _longer(short): high} for kind, high in second.items())
    return max(extrapolated(line.__getitem__, short, tokens) for line in lines)


def _longer(short: int) -> int:
    return 2 * short - 1
