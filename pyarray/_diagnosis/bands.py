"""A report's samples as one band for each of its main holders."""

from pyarray._records.bands import Band, totals
from pyarray._records.sums import container, grouped

from .holder_series import join
from .report import LeakReport

_MOST_NAMED = 4
# A holder below this share of the largest of its kind could not be seen, so it gets no name.
_LEAST_SHARE = 0.01


def growing_and_other(report: LeakReport) -> tuple[list[Band], list[Band]]:
    """Each largest first. What grows is what a finding names."""
    blamed = {id(row) for holder in report._blamed for row in holder.last}
    by_container = grouped(
        report._series.holders, lambda each: (id(each.last[0]) in blamed, container(each.last[0]))
    )
    bands: dict[bool, list[Band]] = {True: [], False: []}
    for (grows, _), members in by_container.items():
        bands[grows].append(Band((whole := join(members)).holder, whole["kept_bytes"]))
    return _few(bands[True], "others that grow"), _few(bands[False], "other holders")


def _few(bands: list[Band], others: str) -> list[Band]:
    bands = sorted((b for b in bands if max(b.values) > 0), key=lambda band: -max(band.values))
    least = max(bands[0].values) * _LEAST_SHARE if bands else 0
    named = [band for band in bands[:_MOST_NAMED] if max(band.values) >= least]
    rest = bands[len(named) :]
    return [*named, Band(others, totals(rest))] if rest else named
