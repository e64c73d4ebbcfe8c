"""Holders that gain arrays or bytes."""

from collections.abc import Iterable, Iterator

from pyarray._base.text import counted, size
from pyarray._diagnosis import trend
from pyarray._diagnosis.benign import BUILDS_MODELS, IN_USE
from pyarray._diagnosis.holder_series import Suspect
from pyarray._diagnosis.report import LeakKind
from pyarray._diagnosis.thresholds import LEAST_ARRAYS, LEAST_BYTES
from pyarray._records.array import is_oversized

from .claims import Case, Claim, blame

COPY = "copy and evaluate the part you keep, with mx.contiguous() and mx.eval(), or pa.compact()"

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
_MOST_NOTES = 5


def _gain(suspect: Suspect) -> tuple[int, str]:
    """In bytes, and in words."""
    count = trend.rise(suspect["arrays"]) or trend.rise(suspect["opaque"])
    words = counted(count, "array", signed=True) if count else "the same arrays, larger"
    return trend.rise(suspect["kept_bytes"]), words


def _with_memory(suspects: Iterable[Suspect]) -> list[Suspect]:
    """Leave out the holders of 0 bytes, such as a list of views of another holder's buffer."""
    return [suspect for suspect in suspects if any(row.kept_bytes for row in suspect.last)]


def overlooked_holders(case: Case) -> Iterator[Claim]:
    for suspect in _with_memory(case.leaking):
        crossed = {row.via[0] for row in suspect.last} & {"history", "unknown"}
        # Only a holder that multiplies is to blame: one generator with a growing list in it is not.
        if suspect.fork is not None:
            crossed |= {via for row in suspect.last for via in row.via[suspect.fork :]}
        if via := next((via for via in _CROSSINGS if via in crossed), None):
            kind, fix = _CROSSINGS[via]
            yield blame(kind, suspect, *_gain(suspect), fix)


def promotions(case: Case) -> Iterator[Claim]:
    fix = "cast the other operand to these arrays' dtype: one float32 array promotes the result"
    for suspect in case.leaking:
        if widened := case.evidence.promoted(suspect):
            detail = "the same elements in a wider dtype"
            yield blame(LeakKind.DTYPE_PROMOTION, suspect, widened, detail, fix)


def oversized_views(case: Case) -> Iterator[Claim]:
    """A lazy slice is one too: evaluating it would give nothing back."""
    for suspect in case.leaking:
        are_slices = 2 * suspect["slices"][-1] > suspect["pending"][-1]
        kept = trend.rise(suspect["kept_bytes" if are_slices else "buffer_bytes"])
        shown, each = trend.rise(suspect["nbytes"]), max(1, trend.rise(suspect["arrays"]))
        if kept - shown > max(shown, LEAST_BYTES) and is_oversized(kept / each, shown / each):
            detail = f"{_gain(suspect)[1]} that use {size(shown)} of it"
            yield blame(LeakKind.OVERSIZED_VIEW, suspect, kept, detail, COPY)


def containers(case: Case) -> Iterator[Claim]:
    fix = "drop old entries or bound it; for a scalar, keep .item() instead"
    for suspect in _with_memory(case.leaking):
        amount, detail = _gain(suspect)
        if amount < LEAST_BYTES and trend.rise(suspect["arrays"]) >= LEAST_ARRAYS:
            detail += "; few bytes, but Metal caps the number of buffers"
        yield blame(LeakKind.GROWING_CONTAINER, suspect, amount, detail, fix)


def excused(case: Case) -> Iterator[Claim]:
    noted = _with_memory(s for s, reason in case.excused.items() if reason != BUILDS_MODELS)
    for suspect in sorted(noted, key=lambda suspect: -_gain(suspect)[0])[:_MOST_NOTES]:
        reason, grown = case.excused[suspect], _gain(suspect)[0]
        has_stopped = not case.evidence.goes_on(suspect["kept_bytes"], suspect.times)
        is_loading = all(r.is_weights for r in suspect.last) or (reason == IN_USE and has_stopped)
        if not is_loading and suspect.last[0].via[0] != "unknown":
            arrays = f" in {counted(trend.rise(suspect['arrays']), 'array')}" * (
                grown < LEAST_BYTES
            )
            yield Claim(f"{suspect.holder} grew by {size(grown)}{arrays} and {reason}.", [suspect])
