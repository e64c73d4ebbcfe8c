"""What the dates of a holder's arrays say: when they were born, and if they were used again."""

from typing import NamedTuple

from .series import Series


class Life(NamedTuple):
    born: int
    evaluation: int
    """How many evaluations came before its birth."""
    used: int


def lives(series: Series, index: int = -1) -> list[Life]:
    """Those that stand for the holder's arrays in one sample, oldest first."""
    return sorted(Life(*dates) for group in series.groups[index] for dates in group.lives or ())


def rounds(series: Series) -> int:
    """After how many different evaluations the survivors were born, up to about 16."""
    # The parts of one entry can be made at different moments, so alike arrays are compared.
    each = [len({dates[1] for dates in group.lives or ()}) for group in series.groups[-1]]
    if max(each, default=0) > 1:
        return max(each)
    return len({life.evaluation for life in lives(series)})


def are_used(series: Series) -> bool:
    """Whether most of the older ones were used after the newer ones began to arrive."""
    found = lives(series)
    older = found[: len(found) // 2]
    used = [life for life in older if life.used >= found[len(found) * 3 // 4].born]
    return bool(older) and 2 * len(used) >= len(older)


def are_recent(series: Series, now: int) -> bool:
    """Whether they were born until late: the wait since is at most half of the time they took."""
    found = lives(series)
    seen = max(group.seen or now for group in series.groups[-1])
    # A few entries at long intervals are not late for being one or two intervals ago.
    pause = max(1 / 2, 2 / max(1, rounds(series) - 1))
    return seen - found[-1].born <= (found[-1].born - found[0].born) * pause


def first_eviction(series: Series) -> int | None:
    """The first sample in which the holder has lost its oldest array, as a bounded cache does."""
    oldest = None
    for index in range(len(series.groups)):
        found = lives(series, index)
        if oldest is not None and (not found or found[0].born > oldest):
            return index
        oldest = found[0].born if found else None
    return None
