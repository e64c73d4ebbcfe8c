"""The reports of all ranks of one distributed run."""

from dataclasses import dataclass

from pyarray._base.text import printable
from pyarray._base.wrapping import fitted
from pyarray._inspection.wording import counted, size

from .report import LeakReport


def growth(report: LeakReport) -> int:
    return sum(finding.bytes for finding in report.findings)


@dataclass(repr=False)
class Cluster:
    ranks: list[LeakReport]
    growing: list[int | None]
    """The ranks that have a finding, most growth first."""

    @classmethod
    def of(cls, reports: list[LeakReport]) -> "Cluster":
        ranks = sorted(reports, key=lambda report: report.rank or 0)
        return cls(ranks, [r.rank for r in sorted(ranks, key=lambda r: -growth(r)) if r.findings])

    @property
    def worst(self) -> LeakReport:
        return max(self.ranks, key=lambda r: (bool(r.findings), growth(r), r.totals.active_bytes))

    @property
    def headline(self) -> str:
        ranks = counted(len(self.ranks), "rank")
        if not self.growing:
            return f"None of {ranks} grows."
        others = ", ".join(map(str, self.growing[1:]))
        return f"Of {ranks}, rank {self.growing[0]} grows" + (
            f" most, then {others}." if others else "."
        )

    def __repr__(self) -> str:
        rows = [
            printable(f"  rank {r.rank:<3} {size(r.totals.active_bytes):>11}  {r._summary}")
            for r in self.ranks
        ]
        return fitted(self.headline, *rows, "", f"Rank {self.worst.rank}:", repr(self.worst))
