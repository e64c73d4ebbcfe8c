"""What a report says of a budget: plain data that holds no array."""

from dataclasses import dataclass

from pyarray._base.display import Fact, Line, Note, Title
from pyarray._base.keyed import Record
from pyarray._base.text import format_bytes

from .peak import Peak, Temporary, largest_lines


@dataclass(slots=True)
class Limit(Record):
    """A budget's size and options."""

    bytes: int
    strict: bool
    """Whether the budget refuses an evaluation before it starts, as a hard `fit` does."""
    soft: bool
    fit: bool
    chunk: bool
    offload: bool


@dataclass(slots=True)
class BudgetUse(Limit):
    """The budget that a run exceeded most, or else its smallest."""

    over_bytes: int = 0
    site: str | None = None
    """The line that went furthest over."""
    over_by: str | None = None
    """`held` if memory was over before that line ran, and otherwise `allocated`."""

    def _note(self, peak: Peak | None) -> str:
        budget = f"the {'soft ' if self.soft else ''}budget of {format_bytes(self.bytes)}"
        if not self.over_bytes:
            is_unplanned = self.fit and not (peak and peak.fitted)
            start = "Nothing needed a plan to keep" if is_unplanned else "Memory kept"
            return f"{start} within {budget}."
        highest, is_held = self.bytes + self.over_bytes, self.over_by == "held"
        subject, largest = f"A peak of {format_bytes(highest)} at {self.site}", []
        if peak and peak.bytes == highest:
            subject = f"The peak of {format_bytes(highest)}"
            largest = [r.holder for r in peak.held] if is_held else []
            largest += [] if is_held else [r._what for r in peak.temporaries]
        cause = "what was held" if is_held else "what its line allocated"
        cause += f" (most of all {largest[0]})" if largest else ""
        note = (
            f"{subject} was over {budget} by {format_bytes(self.over_bytes)}, because of {cause}."
        )
        if not (is_held or self.strict or self.fit):
            note += " --strict refuses such an evaluation, and --fit plans it."
        return note


@dataclass(slots=True)
class Refusal(Record):
    """An evaluation that a budget refused."""

    site: str | None
    budget_bytes: int
    held_bytes: int
    rise_bytes: int
    """The least that the evaluation would have added to `held_bytes`."""
    temporaries: list[Temporary]
    advice: str

    @property
    def _needed(self) -> int:
        return self.held_bytes + self.rise_bytes

    @property
    def _text(self) -> str:
        return (
            f"needs {format_bytes(self.rise_bytes)}, and {format_bytes(self.held_bytes)} of "
            "the budget of "
            f"{format_bytes(self.budget_bytes)} is in use"
        )

    def _lines(self, most: int | None, *, with_advice: bool) -> list[Line]:
        whole = self.rise_bytes or 1
        return [
            Title("The budget refused an evaluation" + (f" at {self.site}" if self.site else "")),
            Note(f"  It {self._text}."),
            *largest_lines([(r.bytes, r._line(whole)) for r in self.temporaries], whole, most),
            *[Fact("advice", self.advice)] * with_advice,
        ]
