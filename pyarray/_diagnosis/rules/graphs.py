"""`pending_graph`, beyond what one holder shows."""

from collections.abc import Iterable, Iterator

from pyarray._diagnosis import fixes, survivors
from pyarray._diagnosis.history import (
    History,
)
from pyarray._diagnosis.report import Finding, LeakKind
from pyarray._diagnosis.series import Series
from pyarray._inspection.search import RANDOM_STATE
from pyarray._inspection.wording import counted

NODE_BYTES = 400  # About what one pending operation takes on the host.


def advice(holders: Iterable[Series]) -> str:
    """Each holder's groups are taken from the last sample in which it had something pending."""
    groups = []
    for series in holders:
        groups += next((now for now in series.groups[::-1] if any(g.pending for g in now)), [])
    return f"evaluate it each step: {fixes.evaluation(groups)}"


def as_one(found: list[tuple[Finding, Series]]) -> Finding:
    """One missing `mx.eval` leaves many holders pending."""
    found.sort(key=lambda pair: -pair[0].bytes)
    (finding, _), *others = found
    if others:
        finding.bytes = sum(other.bytes for other, _ in found)
        finding.detail += f", and {counted(len(others), 'other holder')}"
        finding.fix = advice(series for _, series in found)
    return finding


def unread_graphs(history: History) -> Iterator[tuple[Finding, Series]]:
    """Where graphs cannot be read: arrays that stay pending while memory with no owner grows."""
    unowned = history.beyond_doubt("unowned_bytes")
    grown = unowned or history.beyond_doubt("host_bytes")
    suspects = []
    for leaf in history.leaves if grown else ():
        late = leaf.groups[len(history.times) // 2 :]
        unread = sum(bool(now) and now[0].pending_nodes is None for now in late)
        if unread >= max(2, len(late) - 1) and leaf.holder != RANDOM_STATE[0].text:
            suspects.append(leaf)
    for leaf in filter(_is_touched, suspects):
        detail, amount = "always pending; its graph was not read", 0 if unowned else grown
        fix = advice([leaf])
        kind = LeakKind.PENDING_GRAPH
        yield Finding(kind, leaf.holder, leaf.site, amount, detail, fix, _stack=leaf.stack), leaf


def _is_touched(leaf: Series) -> bool:
    """An array that the program no longer works on is merely lazy."""
    if all(group.lives is None for group in leaf.last):
        return bool(leaf.site)
    halfway = len(leaf.groups) // 2
    earlier, last = (survivors.lives(leaf, index) for index in (halfway, -1))
    return earlier != last
