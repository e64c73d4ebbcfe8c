"""The rules for arrays that take more memory than they should, even if they no longer grow."""

from collections.abc import Iterator

from pyarray._base.paths import spelled
from pyarray._base.text import counted, format_bytes
from pyarray._diagnosis import fixes
from pyarray._diagnosis.holder_series import HolderSeries
from pyarray._diagnosis.report import LeakKind
from pyarray._diagnosis.series import Series
from pyarray._records.sample import Row
from pyarray._records.sums import by_group, grouped

from .claims import Claim, Unclaimed, blame
from .growth import COPY

# Waste is this many times what the arrays show, this large, and this share of active memory.
_MANY_TIMES, _LEAST_WASTE, _LEAST_SHARE = 4, 2 << 20, 0.05
# In each of this many samples at the end. A step's own views are waste for a moment.
_LASTING = 3
_HALVES = {"float16", "bfloat16"}


def _waste(rows: list[Row]) -> int:
    spare = sum(row.spare_bytes for row in rows)
    shown = sum(row.nbytes for row in rows)
    wasted = spare + max(0, sum(row.graph_bytes or 0 for row in rows) - shown)
    return wasted if wasted >= (_MANY_TIMES - 1) * shown else 0


def _is_stored(series: Series, holder: HolderSeries) -> bool:
    """Whether the holder's arrays are kept from step to step, and not made anew in each."""
    if not series.can_date(holder):
        return holder["arrays"][-1] >= series.thresholds.least_rounds + 1
    is_old = any(life.born <= series.times[-_LASTING] for life in holder.lives())
    rounds = max(len({life.round for life in holder.lives(i)}) for i in range(-_LASTING, 0))
    return is_old or rounds >= series.thresholds.least_rounds


def kept_for_little(unclaimed: Unclaimed) -> Iterator[Claim]:
    series = unclaimed.series
    least = max(_LEAST_WASTE, _LEAST_SHARE * series.final.totals.active_bytes)
    for holder in unclaimed.holders if len(series.samples) > _LASTING else ():
        row, wasted = holder.last[0], list(map(_waste, holder.rows[-_LASTING:]))
        if min(wasted) < _LEAST_WASTE or wasted[-1] < least or row.is_garbage:
            continue
        if not _is_stored(series, holder):
            continue
        shown, kept = format_bytes(holder["nbytes"][-1]), format_bytes(holder["kept_bytes"][-1])
        detail = f"{counted(holder['arrays'][-1], 'array')} of {shown}, keeping {kept}"
        pending, slices = holder["pending"][-1], holder["slices"][-1]
        if holder.in_library or not holder.made:
            yield Claim(f"{holder.name} has {detail}.", [holder])
        elif pending and not slices and row.dtype and not holder["spare_bytes"][-1]:
            fix = fixes.evaluate([holder])
            yield blame(LeakKind.PENDING_GRAPH, holder, wasted[-1], detail, fix)
        else:
            yield blame(LeakKind.OVERSIZED_VIEW, holder, wasted[-1], detail, COPY)


def mixed_halves(unclaimed: Unclaimed) -> Iterator[Claim]:
    halves = [row for row in unclaimed.series.final.rows if row.is_weights and row.dtype in _HALVES]
    for model in by_group(halves):
        by_dtype = grouped(model.rows, lambda row: row.dtype)
        if len(by_dtype) > 1:
            fewer = min(by_dtype.values(), key=lambda rows: sum(row.nbytes for row in rows))
            odd = max(fewer, key=lambda row: row.nbytes)
            made = f", made at {odd.site}," if odd.site else ""
            yield Claim(
                f"The model mixes float16 and bfloat16, which gives float32: {spelled(odd.path)}"
                f"{made} is {odd.dtype}. Give it one dtype with set_dtype().",
                [],
            )
