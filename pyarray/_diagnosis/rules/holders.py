"""A holder that grows: whether that is a leak, and of which kind."""

from pyarray._diagnosis import survivors, trend
from pyarray._diagnosis.history import (
    LEAST_ARRAYS,
    LEAST_BYTES,
    LEAST_ROUNDS,
    LEAST_ROUNDS_IN_A_LIBRARY,
    History,
)
from pyarray._diagnosis.report import Finding, LeakKind
from pyarray._diagnosis.series import Series
from pyarray._inspection.buffers import is_oversized
from pyarray._inspection.wording import counted, size

from .graphs import NODE_BYTES, advice

# By what a holder path crosses. The first that applies decides.
_CROSSINGS = {
    "unknown": (
        LeakKind.UNEXPLAINED,
        "look for an extension module that keeps the arrays it is given",
    ),
    "history": (
        LeakKind.NOTEBOOK_HISTORY,
        "end the cell with `;` or print the value; `%release` or `%reset -f out` drops the rest",
    ),
    "exception": (
        LeakKind.HELD_EXCEPTION,
        "keep the error's text, not the exception: its traceback holds every frame's variables",
    ),
    "frame": (
        LeakKind.SUSPENDED_FRAME,
        "close() each generator or cancel each task that is no longer wanted",
    ),
    "view": (
        LeakKind.NUMPY_VIEW,
        "copy what you keep, with .copy() or np.array(): a view holds the whole MLX buffer",
    ),
    "thread": (
        LeakKind.IDLE_THREAD,
        "have the thread `del` its last job before it waits, or do each job in a function",
    ),
}


def excuse(history: History, series: Series) -> str | None:
    """Why a holder that grew in a run is no leak, or None if its arrays are survivors."""
    if not history.dated or history.multiplies(series, "opaque") or history.promoted(series):
        return None
    if history.deepens(series):
        return None
    if not history.multiplies(series, "arrays"):
        if history.more_nodes(series):
            return None
        is_growing = history.goes_on(history.as_seen(series, "buffer_bytes"))
        return "is in use" if is_growing else "levelled off"
    arrays = history.as_seen(series, "arrays")
    if all(group.lives is None for group in series.last):  # The probe did not see them made.
        return None if history.goes_on(arrays) else "levelled off"
    if survivors.are_used(series):
        return "is in use"
    if not survivors.lives(series):
        return "was given back"
    if not history.goes_on(arrays) or not survivors.are_recent(series, history.times[-1]):
        return "levelled off"
    if (evicting := survivors.first_eviction(series)) is not None:
        since = [series["arrays"][evicting]] * evicting + arrays[evicting:]
        if not history.growth(since, 2, few=True):
            return "levelled off"
    rounds = trend.rise(arrays) if history.is_lazy else survivors.rounds(series)
    if rounds < (LEAST_ROUNDS_IN_A_LIBRARY if series.in_library else LEAST_ROUNDS):
        return "was filled too few times to judge. Run it for longer"
    return None


def held(history: History, fork: int | None, series: Series) -> Finding:
    """The finding for one growing holder."""
    arrays, buffers, nbytes, opaque = (
        trend.rise(series[figure]) for figure in ("arrays", "buffer_bytes", "nbytes", "opaque")
    )
    nodes = history.more_nodes(series)
    holder = series.holder
    detail = (
        counted(arrays or opaque, "array", signed=True)
        if arrays or opaque
        else "the same arrays, larger"
    )

    def finding(kind: LeakKind, fix: str, amount: int = buffers, detail: str = detail) -> Finding:
        return Finding(kind, holder, series.site, amount, detail, fix, _stack=series.stack)

    # Only a holder that multiplies is to blame: one generator with a growing list in it is not.
    crossed = (
        {via for group in series.last for via in group.via[fork:]} if fork is not None else set()
    )
    crossed |= {group.via[0] for group in series.last} & {"history", "unknown"}
    for via, (kind, fix) in _CROSSINGS.items():
        if via in crossed:
            return finding(kind, fix)
    # Evaluating does not help a holder whose arrays would then be large themselves.
    is_lazy = history.deepens(series) or not arrays or nbytes < LEAST_BYTES
    if (
        nodes
        and is_lazy
        and buffers <= max(LEAST_BYTES, trend.rise(history.total("unowned_bytes")))
    ):
        detail = counted(nodes, "pending operation", signed=True)
        return finding(LeakKind.PENDING_GRAPH, advice([series]), nodes * NODE_BYTES, detail)
    if widened := history.promoted(series):
        fix = "cast the other operand to these arrays' dtype: one float32 array promotes the result"
        return finding(LeakKind.DTYPE_PROMOTION, fix, widened, "the same elements in a wider dtype")
    each = max(1, arrays)
    if buffers - nbytes > max(nbytes, LEAST_BYTES) and is_oversized(buffers / each, nbytes / each):
        fix = "copy the part you keep, with mx.contiguous() and mx.eval(), or call pa.compact()"
        return finding(
            LeakKind.OVERSIZED_VIEW, fix, detail=f"{detail} that use {size(nbytes)} of it"
        )
    if buffers + history.unowned < LEAST_BYTES and arrays >= LEAST_ARRAYS:
        detail += "; few bytes, but Metal caps the number of buffers"
    fix = "drop old entries or bound it; for a scalar, keep .item() instead"
    return finding(LeakKind.GROWING_CONTAINER, fix, detail=detail)
