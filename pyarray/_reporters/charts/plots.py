"""What `.plot()` gives for each kind of result."""

from typing import Any

from pyarray._base.views import as_figure
from pyarray._diagnosis.report import LeakReport
from pyarray._inspection.snapshot import Snapshot

from .holders import growth, tiles, treemap
from .timeline import timeline

_TREEMAP_HEIGHT, _GAP = 260, 70

as_figure.register(growth)


@as_figure.register
def _snapshot(snapshot: Snapshot) -> Any:
    return treemap(snapshot.groups, snapshot.totals)


@as_figure.register
def _report(report: LeakReport) -> Any:
    """The timeline, over the treemap of its end."""
    if not report._samples:
        return treemap(report._groups, report.totals)
    drawn = timeline(report)
    height = drawn.layout.height + _TREEMAP_HEIGHT + _GAP
    below = (_TREEMAP_HEIGHT + _GAP) / height
    for axis in drawn.select_yaxes():
        axis.domain = [min(1, below + edge * (1 - below)) for edge in axis.domain]
    place = {"domain": {"y": [0, _TREEMAP_HEIGHT / height]}}
    return drawn.add_trace(tiles(report._groups, report.totals) | place).update_layout(
        height=height
    )
