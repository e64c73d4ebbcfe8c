"""The rules for holders that gain arrays or bytes."""

from collections.abc import Iterable, Iterator

from pyarray._base.paths import Via
from pyarray._base.text import counted, format_bytes
from pyarray._diagnosis import trend
from pyarray._diagnosis.benign import BUILDS_MODELS, IN_USE
from pyarray._diagnosis.holder_series import HolderSeries
from pyarray._diagnosis.report import LeakKind
from pyarray._diagnosis.thresholds import LEAST_ARRAYS, LEAST_BYTES
from pyarray._records.array import is_oversized

from .claims import Claim, Unclaimed, blame

COPY = "copy and evaluate the part you keep, with mx.contiguous() and mx.eval(), or pa.compact()"

# By what a holder path crosses. The first that applies decides.
_CROSSINGS = {
    Via.UNKNOWN: (
        LeakKind.UNEXPLAINED,
        "look for an extension module that keeps the arrays it is given",
    ),
    Via.HISTORY: (
        LeakKind.NOTEBOOK_HISTORY,
        "end the cell with `;` or print the value; `%release` or `%reset -f out` drops the rest",
    ),
    Via.EXCEPTION: (
        LeakKind.HELD_EXCEPTION,
        "keep the error's text, not the exception: its traceback holds every frame's variables",
    ),
    Via.FRAME: (
        LeakKind.SUSPENDED_FRAME,
        "close() each generator or cancel each task that is no longer wanted",
    ),
    Via.VIEW: (
        LeakKind.NUMPY_VIEW,
        "copy what you keep, with .copy() or np.array(): a view holds the whole MLX buffer",
    ),
    Via.THREAD: (
        LeakKind.IDLE_THREAD,
        "have the thread `del` its last job before it waits, or do each job in a function",
    ),
}
_MOST_NOTES = 5


def _gain(holder: HolderSeries) -> tuple[int, str]:
    """Return what the holder gained: in bytes, and in words such as `+3 arrays`."""
    count = trend.rise(holder["arrays"]) or trend.rise(holder["opaque"])
    words = counted(count, "array", signed=True) if count else "the same arrays, larger"
    return trend.rise(holder["kept_bytes"]), words


def _with_memory(holders: Iterable[HolderSeries]) -> list[HolderSeries]:
    """Leave out the holders of 0 bytes, such as a list of views of another holder's buffer."""
    return [holder for holder in holders if any(row.kept_bytes for row in holder.last)]


def overlooked_holders(unclaimed: Unclaimed) -> Iterator[Claim]:
    for holder in _with_memory(unclaimed.leaking):
        crossed = {row.via[0] for row in holder.last} & {Via.HISTORY, Via.UNKNOWN}
        # Only a holder that multiplies is to blame: one generator with a growing list in it is not.
        if holder.fork is not None:
            crossed |= {via for row in holder.last for via in row.via[holder.fork :]}
        if via := next((via for via in _CROSSINGS if via in crossed), None):
            kind, fix = _CROSSINGS[via]
            yield blame(kind, holder, *_gain(holder), fix)


def promotions(unclaimed: Unclaimed) -> Iterator[Claim]:
    fix = "cast the other operand to these arrays' dtype: one float32 array promotes the result"
    for holder in unclaimed.leaking:
        if widened := unclaimed.series.promoted(holder):
            detail = "the same elements in a wider dtype"
            yield blame(LeakKind.DTYPE_PROMOTION, holder, widened, detail, fix)


def oversized_views(unclaimed: Unclaimed) -> Iterator[Claim]:
    """Find views that keep much larger buffers. A pending slice counts, since it would be one."""
    for holder in unclaimed.leaking:
        are_slices = 2 * holder["slices"][-1] > holder["pending"][-1]
        kept = trend.rise(holder["kept_bytes" if are_slices else "buffer_bytes"])
        shown, each = trend.rise(holder["nbytes"]), max(1, trend.rise(holder["arrays"]))
        if kept - shown > max(shown, LEAST_BYTES) and is_oversized(kept / each, shown / each):
            detail = f"{_gain(holder)[1]} that use {format_bytes(shown)} of it"
            yield blame(LeakKind.OVERSIZED_VIEW, holder, kept, detail, COPY)


def containers(unclaimed: Unclaimed) -> Iterator[Claim]:
    fix = "drop old entries or bound it; for a scalar, keep .item() instead"
    for holder in _with_memory(unclaimed.leaking):
        amount, detail = _gain(holder)
        if amount < LEAST_BYTES and trend.rise(holder["arrays"]) >= LEAST_ARRAYS:
            detail += "; few bytes, but Metal caps the number of buffers"
        yield blame(LeakKind.GROWING_CONTAINER, holder, amount, detail, fix)


def benign(unclaimed: Unclaimed) -> Iterator[Claim]:
    noted = _with_memory(s for s, reason in unclaimed.benign.items() if reason != BUILDS_MODELS)
    for holder in sorted(noted, key=lambda holder: -_gain(holder)[0])[:_MOST_NOTES]:
        reason, grown = unclaimed.benign[holder], _gain(holder)[0]
        has_stopped = not unclaimed.series.goes_on(holder["kept_bytes"], holder.times)
        is_loading = all(r.is_weights for r in holder.last) or (reason == IN_USE and has_stopped)
        if not is_loading and holder.last[0].via[0] is not Via.UNKNOWN:
            arrays = f" in {counted(trend.rise(holder['arrays']), 'array')}" * (grown < LEAST_BYTES)
            yield Claim(
                f"{holder.name} grew by {format_bytes(grown)}{arrays} and {reason}.", [holder]
            )
