"""The rules for `pending_graph`. One missing `mx.eval` is one finding, however many holders."""

from collections.abc import Iterator

from pyarray._base.text import counted
from pyarray._diagnosis import fixes, trend
from pyarray._diagnosis.holder_series import HolderSeries
from pyarray._diagnosis.report import LeakKind
from pyarray._diagnosis.thresholds import LEAST_BYTES
from pyarray._records.sample import RANDOM_STATE

from .claims import NODE_BYTES, Claim, Unclaimed, blame


def _as_one(found: list[tuple[int, HolderSeries, str]]) -> Claim:
    """Return one claim for several pending holders, each given with its bytes and its detail."""
    found = sorted(found, key=lambda entry: -entry[0])
    amounts, holders, (detail, *others) = zip(*found, strict=True)
    detail += f", and {counted(len(others), 'other holder')}" if others else ""
    fix = fixes.evaluate(holders)
    claim = blame(LeakKind.PENDING_GRAPH, holders[0], sum(amounts), detail, fix)
    return claim._replace(holders=list(holders))


def pending_graphs(unclaimed: Unclaimed) -> Iterator[Claim]:
    found = []
    for holder in unclaimed.leaking:
        nodes = unclaimed.series.more_nodes(holder)
        arrays, nbytes, buffers = (
            trend.rise(holder[n]) for n in ("arrays", "nbytes", "buffer_bytes")
        )
        inputs = max(holder["graph_bytes"]) - holder["graph_bytes"][0]
        # Evaluating does not help a holder whose arrays would then be large, or be views.
        would_shrink = nbytes < LEAST_BYTES and (not holder["slices"][-1] or inputs < LEAST_BYTES)
        helps = unclaimed.series.deepens(holder) or not arrays or would_shrink
        if nodes and helps and buffers <= max(LEAST_BYTES, inputs):
            detail = counted(nodes, "pending operation", signed=True)
            found.append((nodes * NODE_BYTES + inputs, holder, detail))
    if found:
        yield _as_one(found)


def unread_graphs(unclaimed: Unclaimed) -> Iterator[Claim]:
    """Find arrays that stay pending while unexplained memory grows, where graphs cannot be read."""
    series = unclaimed.series
    holders = [
        s
        for s in unclaimed.holders
        if unclaimed.has_unexplained and _is_unread(s) and _is_touched(s)
    ]
    grown = series.surely_unexplained or series.beyond_doubt(series.total("host_bytes"))
    if holders and grown:
        detail = "always pending; its graph was not read"
        claim = _as_one([(grown // len(holders), holder, detail) for holder in holders])
        yield claim._replace(holders=[*holders, series.rest])


def _is_unread(holder: HolderSeries) -> bool:
    late = holder.rows[len(holder.rows) // 2 :]
    unread = sum(any(row.pending_nodes is None for row in now) for now in late)
    return unread >= max(2, len(late) - 1) and holder.path != RANDOM_STATE


def _is_touched(holder: HolderSeries) -> bool:
    """Whether the program still works on the holder's arrays. If not, they are merely lazy."""
    if all(row.lives is None for row in holder.last):
        return bool(holder.made)
    return holder.lives(len(holder.rows) // 2) != holder.lives()
