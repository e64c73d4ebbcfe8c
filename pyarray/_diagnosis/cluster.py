"""The reports of all ranks of one distributed run."""

from dataclasses import dataclass

from pyarray._base.display import Amount, Line, Section, Shown, Title, as_text
from pyarray._base.text import counted, format_bytes

from .report import LeakReport


def growth(report: LeakReport) -> int:
    return sum(finding.bytes for finding in report.findings)


@dataclass(repr=False)
class Cluster(Shown):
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

    def _lines(self) -> list[Line]:
        sizes = [report.totals.active_bytes for report in self.ranks]
        rows = [
            Amount(
                format_bytes(active),
                active / (max(sizes) or 1),
                f"rank {report.rank}:",
                report._summary,
            )
            for report, active in zip(self.ranks, sizes, strict=True)
        ]
        style = "div.pa-finding" if self.growing else "div.pa-finding.pa-clean"
        return [Section([Title(self.headline), *rows], style)]

    def _text(self, *, in_full: bool = False) -> str:
        worst = self.worst._text(in_full=in_full)
        return f"{as_text(self._lines())}\n\nRank {self.worst.rank}:\n{worst}"
