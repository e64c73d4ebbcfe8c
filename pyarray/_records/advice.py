"""A step that would lower a peak."""

from typing import NamedTuple

from pyarray._base.text import format_bytes

# Advice is given for what is at least this share of the peak, or else for the largest part.
WORTHWHILE = 0.2


class Advice(NamedTuple):
    step: str
    saving: float
    is_cure: bool = False
    """Whether it mends a mistake, at no cost. Then it comes before any command."""

    def __str__(self) -> str:
        return f"{self.step} (saves up to {format_bytes(self.saving)})"
