"""What a rule is given, and what it gives back."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from pyarray._diagnosis.holder_series import HolderSeries
from pyarray._diagnosis.report import Finding, LeakKind
from pyarray._diagnosis.series import Series

NODE_BYTES = 400  # About what one pending operation takes on the host.


class Unclaimed(NamedTuple):
    """What a rule is given: the holders and bytes that no earlier rule has claimed."""

    series: Series
    holders: list[HolderSeries]
    """Each holder, with none joined."""
    leaking: list[HolderSeries]
    """The holders that grew with no benign reason, joined where they grew as one."""
    benign: dict[HolderSeries, str]
    has_unexplained: bool
    """Whether no rule has claimed the unexplained memory yet."""
    claimed_cache_bytes: int
    """How much of MLX's buffer cache earlier rules have claimed."""


class Claim(NamedTuple):
    verdict: Finding | str
    """A finding, or the text of a note."""
    holders: list[HolderSeries]
    cache_bytes: int = 0
    """How much of MLX's buffer cache this claim accounts for."""


Rule = Callable[[Unclaimed], Iterable[Claim]]


def blame(kind: LeakKind, holder: HolderSeries, amount: int, detail: str, fix: str) -> Claim:
    """Return a claim with a finding on one holder, at the line that made what grows."""
    site, stack = (made.site, made.stack) if (made := holder.made) else (None, None)
    return Claim(Finding(kind, holder.path, site, amount, detail, fix, _stack=stack), [holder])
