"""The closing sample, which stands for the last evaluation of a run."""

from dataclasses import replace

from pyarray._inspection.lives import LiveRow
from pyarray._probe import probe
from pyarray._records.sample import Occasion, Row, Sample
from pyarray._records.sums import grouped


def closing_sample(last: Sample, live_rows: list[LiveRow], end: Sample) -> Sample:
    """Return a sample of the program as it was at its last evaluation.

    Nobody knew that evaluation to be the last. What the program has let go of since, as when
    `main()` returned, is taken from the last sample before.
    """
    final = probe.counters().evaluations
    dated = [each.dated(alive_after=final) for each in live_rows]
    earlier = grouped([*dated, *(r for r in last.rows if r.opaque)], lambda row: row.key)
    later = grouped(end.rows, lambda row: row.key)
    by_oldest = {same[0].oldest: same for same in later.values() if same[0].oldest}
    rows = []
    for key, same in earlier.items():
        now = later.pop(key, None)
        if not now and same[0].is_nameless:  # Such as a comprehension's list. It has a name now.
            now = by_oldest.get(same[0].oldest)
        is_kept = now and _count(now) >= _count(same)
        rows += now if now and is_kept else [replace(row, seen=last.ticks) for row in same]
    for same in later.values():
        # Any others have only changed their holder, or have become garbage since.
        if min(row.oldest for row in same) > last.ticks and not same[0].is_garbage:
            rows += same
    fuller = max(end, last, key=lambda sample: sample.totals.active_bytes)
    pool = max(end.totals.pool_bytes, last.totals.pool_bytes)
    traced = max(end.compiled, last.compiled, key=lambda found: sum(c.traces for c in found))
    return replace(
        end,
        occasion=Occasion.CLOSING,
        totals=replace(fuller.totals, cache_bytes=pool - fuller.totals.active_bytes),
        in_flight=fuller.in_flight,
        rows=rows,
        compiled=traced,
        cache_limit=last.cache_limit,
    )


def _count(rows: list[Row]) -> int:
    return sum(row.arrays + row.opaque for row in rows)
