"""What takes more memory than it should, whether or not it still grows."""

from collections.abc import Iterator

from pyarray._base.text import counted, size
from pyarray._diagnosis import fixes
from pyarray._diagnosis.holder_series import Suspect
from pyarray._diagnosis.report import LeakKind
from pyarray._diagnosis.series import Evidence
from pyarray._records.sample import Row
from pyarray._records.sums import by_part, grouped

from .claims import Case, Claim, blame
from .growth import COPY

# Waste is this many times what the arrays show, this large, and this share of active memory.
_MANY_TIMES, _LEAST_WASTE, _LEAST_SHARE = 4, 2 << 20, 0.05
# In each of this many ledgers at the end. A step's own views are waste for a moment.
_LASTING = 3
_HALVES = {"float16", "bfloat16"}


def _waste(rows: list[Row]) -> int:
    spare = sum(row.spare_bytes for row in rows)
    shown = sum(row.nbytes for row in rows)
    wasted = spare + max(0, sum(row.graph_bytes or 0 for row in rows) - shown)
    return wasted if wasted >= (_MANY_TIMES - 1) * shown else 0


def _is_stored(evidence: Evidence, suspect: Suspect) -> bool:
    """Whether its arrays are kept from step to step, and not made anew in each."""
    if not evidence.can_date(suspect):
        return suspect["arrays"][-1] >= evidence.standard.least_rounds + 1
    is_old = any(life.born <= evidence.times[-_LASTING] for life in suspect.lives())
    rounds = max(len({life.evaluation for life in suspect.lives(i)}) for i in range(-_LASTING, 0))
    return is_old or rounds >= evidence.standard.least_rounds


def kept_for_little(case: Case) -> Iterator[Claim]:
    evidence = case.evidence
    least = max(_LEAST_WASTE, _LEAST_SHARE * evidence.final.totals.active_bytes)
    for suspect in case.holders if len(evidence.ledgers) > _LASTING else ():
        row, wasted = suspect.last[0], list(map(_waste, suspect.rows[-_LASTING:]))
        if min(wasted) < _LEAST_WASTE or wasted[-1] < least or row.is_garbage:
            continue
        if not _is_stored(evidence, suspect):
            continue
        shown, kept = size(suspect["nbytes"][-1]), size(suspect["kept_bytes"][-1])
        detail = f"{counted(suspect['arrays'][-1], 'array')} of {shown}, keeping {kept}"
        pending, slices = suspect["pending"][-1], suspect["slices"][-1]
        if suspect.in_library or not suspect.made:
            yield Claim(f"{suspect.holder} has {detail}.", [suspect])
        elif pending and not slices and row.dtype and not suspect["spare_bytes"][-1]:
            fix = fixes.evaluate([suspect])
            yield blame(LeakKind.PENDING_GRAPH, suspect, wasted[-1], detail, fix)
        else:
            yield blame(LeakKind.OVERSIZED_VIEW, suspect, wasted[-1], detail, COPY)


def mixed_halves(case: Case) -> Iterator[Claim]:
    halves = [row for row in case.evidence.final.rows if row.is_weights and row.dtype in _HALVES]
    for model in by_part(halves):
        by_dtype = grouped(model.rows, lambda row: row.dtype)
        if len(by_dtype) > 1:
            fewer = min(by_dtype.values(), key=lambda rows: sum(row.nbytes for row in rows))
            odd = max(fewer, key=lambda row: row.nbytes)
            made = f", made at {odd.site}," if odd.site else ""
            yield Claim(
                f"The model mixes float16 and bfloat16, which gives float32: {''.join(odd.path)}"
                f"{made} is {odd.dtype}. Give it one dtype with set_dtype().",
                [],
            )
