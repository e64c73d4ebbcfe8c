"""What a recording has, whether it is being made or was read from a file."""

from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from .budgets import BudgetUse, Refusal
from .calls import Call
from .peak import Peak, PeakShares
from .sample import Ledger, Occasion
from .sums import Held
from .timeline import Timeline

_MOST_LEDGERS = 400
# END stands for the last evaluation unless the program had let go of more than this share by then.
_LET_GO = 0.2


class _Dated(Protocol):
    @property
    def ticks(self) -> int | None: ...


D = TypeVar("D", bound=_Dated)


def add_thinning(ledgers: list[D], new: D) -> None:
    """Keeps the newest, and ever fewer of the older ones."""
    if len(ledgers) >= _MOST_LEDGERS:
        half = _MOST_LEDGERS // 2
        gap = ((ledgers[-half].ticks or 0) - (ledgers[0].ticks or 0)) / (half // 2)
        kept = ledgers[:1]
        for older in ledgers[1:-half]:
            if gap > 0 and (older.ticks or 0) - (kept[-1].ticks or 0) >= gap:
                kept.append(older)
        ledgers[:-half] = kept
    ledgers.append(new)


@dataclass
class Recording:
    ledgers: list[Ledger] = field(default_factory=list)
    timeline: Timeline = field(default_factory=Timeline)
    calls: dict[int, Call] = field(default_factory=dict)
    peak: Peak | None = None
    peak_shares: PeakShares | None = None
    idle: list[Held] = field(default_factory=list)
    budget: BudgetUse | None = None
    refusal: Refusal | None = None
    rank: int | None = None
    notes: list[str] = field(default_factory=list)
    running: bool = False
    """Whether the program goes on. Then an `END` ledger is of now."""

    @property
    def end(self) -> Ledger | None:
        return self.ledgers[-1] if self.ledgers[-1].occasion == Occasion.END else None

    @property
    def latest_work(self) -> Ledger:
        """The ledger to show: of now, or else the nearest to the last evaluation."""
        if self.running or not (end := self.end):
            return self.ledgers[-1]
        looks = (
            ledger
            for ledger in reversed(self.ledgers[:-1])
            if ledger.occasion != Occasion.CLOSING
            and not (ledger.occasion == Occasion.UNLOAD and ledger.evaluations == end.evaluations)
        )
        last = next(looks, end)
        return end if end.totals.active_bytes >= last.totals.active_bytes * (1 - _LET_GO) else last
