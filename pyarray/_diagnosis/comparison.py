"""The change between two files: in what was held, and in the peak."""

from collections import Counter
from dataclasses import dataclass

from pyarray._base.display import Amount, Line, Section, Title
from pyarray._base.keyed import Record
from pyarray._base.text import format_bytes
from pyarray._records.peak import NEGLIGIBLE, Peak
from pyarray._records.sample import Sample

from .report import LeakReport
from .snapshot import Diff, Snapshot, difference

_MOST_CAUSES = 4


@dataclass(slots=True)
class PeakCause(Record):
    name: str
    """The name of a holder, or of a temporary."""
    bytes: int


@dataclass(slots=True)
class PeakChange(Record):
    earlier_bytes: int
    later_bytes: int
    causes: list[PeakCause]
    """What changed the peak. The largest change in the peak's own direction comes first."""


@dataclass(repr=False)
class Comparison(Diff):
    peak: PeakChange

    def _peak_lines(self) -> list[Line]:
        earlier, later = self.peak.earlier_bytes, self.peak.later_bytes
        share = f", {later / earlier - 1:+,.0%}" if earlier > 0 else ""
        title = (
            f"Peak {format_bytes(earlier)} to {format_bytes(later)}: "
            f"{format_bytes(later - earlier, True)}{share}"
        )
        most = max((abs(cause.bytes) for cause in self.peak.causes), default=0) or 1
        rows = [
            Amount(format_bytes(c.bytes, True), c.bytes / most, c.name) for c in self.peak.causes
        ]
        return [Section([Title(title), *rows])]

    def _lines(self) -> list[Line]:
        return self._peak_lines() + super()._lines()


def compare(earlier: Snapshot | LeakReport, later: Snapshot | LeakReport) -> Comparison:
    """Compare two snapshots or reports. A report stands for its program's last use of MLX."""
    change = difference(_sample(later), _sample(earlier))
    peaks = [each.peak if isinstance(each, LeakReport) else None for each in (earlier, later)]
    before, after = (
        peak.bytes if peak else each.totals.peak_bytes
        for peak, each in zip(peaks, (earlier, later), strict=True)
    )
    change.totals.peak_bytes = after - before
    causes = _causes(peaks[0], peaks[1]) if peaks[0] and peaks[1] else []
    return Comparison(change.totals, change.holders, PeakChange(before, after, causes))


def _sample(content: Snapshot | LeakReport) -> Sample:
    if isinstance(content, Snapshot):
        return content._sample
    return Sample(content.totals, content._recording.latest_work.rows)


def _causes(earlier: Peak, later: Peak) -> list[PeakCause]:
    """Return the parts of the peak that changed.

    Parts are matched without their lines and shapes, which differ between versions of a program.
    """
    changes, names = Counter[object](), dict[object, tuple[int, str]]()
    for sign, peak in ((-1, earlier), (1, later)):
        parts = [
            ((r.operation, r.module), r.bytes, f"{r._what} {r._where}") for r in peak.temporaries
        ]
        parts += [((r.holder, None), r.bytes, f"held by {r.holder}") for r in peak.held]
        for key, amount, name in parts:
            changes[key] += sign * amount
            names[key] = max(names.get(key, (0, "")), (amount, name.strip()))
    least = NEGLIGIBLE * max(earlier.bytes, later.bytes)
    causes = [
        PeakCause(names[key][1], amount) for key, amount in changes.items() if abs(amount) > least
    ]
    causes.sort(key=lambda cause: cause.bytes, reverse=later.bytes >= earlier.bytes)
    return causes[:_MOST_CAUSES]
