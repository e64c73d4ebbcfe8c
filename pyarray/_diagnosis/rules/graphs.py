"""`pending_graph`. One missing `mx.eval` leaves many holders pending, and is one finding."""

from collections.abc import Iterator

from pyarray._base.text import counted
from pyarray._diagnosis import fixes, trend
from pyarray._diagnosis.holder_series import Suspect
from pyarray._diagnosis.report import LeakKind
from pyarray._diagnosis.thresholds import LEAST_BYTES
from pyarray._inspection.holder_search import RANDOM_STATE

from .claims import NODE_BYTES, Case, Claim, blame


def _as_one(found: list[tuple[int, Suspect, str]]) -> Claim:
    """From the bytes, the suspect and the detail of each."""
    found = sorted(found, key=lambda entry: -entry[0])
    amounts, suspects, (detail, *others) = zip(*found, strict=True)
    detail += f", and {counted(len(others), 'other holder')}" if others else ""
    fix = fixes.evaluate(suspects)
    claim = blame(LeakKind.PENDING_GRAPH, suspects[0], sum(amounts), detail, fix)
    return claim._replace(suspects=list(suspects))


def pending_graphs(case: Case) -> Iterator[Claim]:
    found = []
    for suspect in case.leaking:
        nodes = case.evidence.more_nodes(suspect)
        arrays, nbytes, buffers = (
            trend.rise(suspect[n]) for n in ("arrays", "nbytes", "buffer_bytes")
        )
        inputs = max(suspect["graph_bytes"]) - suspect["graph_bytes"][0]
        # Evaluating does not help a holder whose arrays would then be large, or be views.
        would_shrink = nbytes < LEAST_BYTES and (not suspect["slices"][-1] or inputs < LEAST_BYTES)
        helps = case.evidence.deepens(suspect) or not arrays or would_shrink
        if nodes and helps and buffers <= max(LEAST_BYTES, inputs):
            detail = counted(nodes, "pending operation", signed=True)
            found.append((nodes * NODE_BYTES + inputs, suspect, detail))
    if found:
        yield _as_one(found)


def unread_graphs(case: Case) -> Iterator[Claim]:
    """Where graphs cannot be read: arrays that stay pending while unexplained memory grows."""
    evidence = case.evidence
    suspects = [s for s in case.holders if case.is_rest_free and _is_unread(s) and _is_touched(s)]
    grown = evidence.surely_unexplained or evidence.beyond_doubt(evidence.total("host_bytes"))
    if suspects and grown:
        detail = "always pending; its graph was not read"
        claim = _as_one([(grown // len(suspects), suspect, detail) for suspect in suspects])
        yield claim._replace(suspects=[*suspects, evidence.rest])


def _is_unread(suspect: Suspect) -> bool:
    late = suspect.rows[len(suspect.rows) // 2 :]
    unread = sum(any(row.pending_nodes is None for row in now) for now in late)
    return unread >= max(2, len(late) - 1) and suspect.holder != RANDOM_STATE[0].text


def _is_touched(suspect: Suspect) -> bool:
    """An array that the program no longer works on is merely lazy."""
    if all(row.lives is None for row in suspect.last):
        return bool(suspect.made)
    return suspect.lives(len(suspect.rows) // 2) != suspect.lives()
