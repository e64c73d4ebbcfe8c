"""A report's samples as one band for each of its main holders."""

from collections import defaultdict
from typing import NamedTuple

from pyarray._diagnosis.report import LeakReport
from pyarray._diagnosis.series import join, leaves_of
from pyarray._inspection.sample import Occasion, Sample, container

_MOST_NAMED = 4
# A holder is steady if it spends half of the samples within this share of its largest size.
_STEADY = 0.02
# A holder below this share of the largest of its kind could not be seen, so it gets no name.
_LEAST_SHARE = 0.01


class Band(NamedTuple):
    name: str
    values: list[int]


def moments(report: LeakReport) -> list[Sample]:
    """Less the exit, which is a cliff, and those amid a graph, when a holder's arrays are lazy."""
    left_out = {Occasion.END}
    if any(sample.occasion == Occasion.EVALUATION for sample in report._samples):
        left_out.add(Occasion.BIRTHS)
    return [s for s in report._samples if s.occasion not in left_out] or report._samples


def grows(values: list[int]) -> bool:
    """Whether it has neither stood still for most of the time, nor been given back."""
    most = max(values)
    is_steady = 2 * sum(value >= most * (1 - _STEADY) for value in values) > len(values)
    return not is_steady and 2 * values[-1] > most


def growing_and_other(report: LeakReport) -> tuple[list[Band], list[Band]]:
    """Each largest first. A holder with a finding counts as growing."""
    by_container = defaultdict(list)
    for leaf in leaves_of(moments(report)):
        by_container[container(leaf.last[0])].append(leaf)
    found = [finding.holder for finding in report.findings if finding.holder]
    growing, other = [], []
    for series in map(join, by_container.values()):
        band = Band(series.holder, series["buffer_bytes"])
        is_found = any(name.startswith(band.name) or band.name.startswith(name) for name in found)
        if is_found or grows(band.values):
            growing.append(band)
        else:
            other.append(band)
    return _few(growing, "others that grow"), _few(other, "other holders")


def _few(bands: list[Band], others: str) -> list[Band]:
    bands = sorted((b for b in bands if max(b.values) > 0), key=lambda band: -max(band.values))
    least = max(bands[0].values) * _LEAST_SHARE if bands else 0
    named = [band for band in bands[:_MOST_NAMED] if max(band.values) >= least]
    rest = bands[len(named) :]
    return [*named, Band(others, totals(rest))] if rest else named


def totals(bands: list[Band]) -> list[int]:
    return [sum(values) for values in zip(*(band.values for band in bands), strict=True)]
