"""What `.plot()` gives for each kind of result."""

from typing import Any

from pyarray._diagnosis.report import LeakReport
from pyarray._diagnosis.snapshot import Diff, Snapshot

from .by_holder import growth, tiles, treemap
from .over_time import timeline

_TREEMAP_HEIGHT, _GAP = 260, 70


def figure_of(result: Snapshot | Diff | LeakReport) -> Any:
    if isinstance(result, Diff):
        return growth(result)
    if isinstance(result, Snapshot):
        return treemap(result._sample)
    drawn = timeline(result)  # Over the treemap of its end.
    height = drawn.layout.height + _TREEMAP_HEIGHT + _GAP
    below = (_TREEMAP_HEIGHT + _GAP) / height
    for axis in drawn.select_yaxes():
        axis.domain = [min(1, below + edge * (1 - below)) for edge in axis.domain]
    place = {"domain": {"y": [0, _TREEMAP_HEIGHT / height]}}
    return drawn.add_trace(tiles(result._recording.latest_work) | place).update_layout(
        height=height
    )
