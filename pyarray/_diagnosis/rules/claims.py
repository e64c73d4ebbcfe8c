"""What a rule is given, and what it gives back."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from pyarray._diagnosis.holder_series import Suspect
from pyarray._diagnosis.report import Finding, LeakKind
from pyarray._diagnosis.series import Evidence

NODE_BYTES = 400  # About what one pending operation takes on the host.


class Case(NamedTuple):
    """The lists have only what no earlier rule has claimed."""

    evidence: Evidence
    holders: list[Suspect]
    """Every holder by itself."""
    leaking: list[Suspect]
    """Those that grew with no excuse, joined where they did so as one."""
    excused: dict[Suspect, str]
    is_rest_free: bool
    """Whether the unexplained memory is."""
    claimed_cache_bytes: int
    """How much of MLX's buffer cache earlier rules have claimed."""


class Claim(NamedTuple):
    verdict: Finding | str
    """Text is a note."""
    suspects: list[Suspect]
    cache_bytes: int = 0
    """How much of MLX's buffer cache it accounts for."""


Rule = Callable[[Case], Iterable[Claim]]


def blame(kind: LeakKind, suspect: Suspect, amount: int, detail: str, fix: str) -> Claim:
    """A finding on one holder, at the line that made what grows."""
    site, stack = (made.site, made.stack) if (made := suspect.made) else (None, None)
    return Claim(Finding(kind, suspect.holder, site, amount, detail, fix, _stack=stack), [suspect])
