"""A step that would lower a peak."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field

from pyarray._base.paths import Path, spelled
from pyarray._base.text import format_bytes

from .storage import in_files

WORTHWHILE = 0.2
"""Advice is given only for what is at least this share of the peak."""
LEAST_SAVING = 64 << 10
"""No advice is given that would save fewer bytes."""
OR = ". Or "


class AdviceKind(enum.StrEnum):
    CURE = enum.auto()
    """The advice mends a mistake at no cost, and so comes first."""
    COMMAND = enum.auto()
    """The advice is to run the program with `--fit`, `--chunk` or `--offload`."""
    SMALLER_WEIGHTS = enum.auto()
    BY_HAND = enum.auto()
    """The advice is to do by hand what `--chunk` may be able to do."""
    OTHER = enum.auto()


@dataclass(slots=True)
class Advice:
    """A sentence, which may name a holder or a module between its `start` and its `end`."""

    kind: AdviceKind
    start: str
    subject: Path = field(default=(), metadata=in_files("steps"))
    end: str = ""
    saving: float | None = None
    """The most bytes that the advice could save, unless its sentence says so itself."""

    def __str__(self) -> str:
        saves = "" if self.saving is None else f" (saves up to {format_bytes(self.saving)})"
        return f"{self.start}{spelled(self.subject)}{self.end}{saves}"


def as_alternatives(pieces: Iterable[Advice]) -> str:
    return OR.join(map(str, pieces))
