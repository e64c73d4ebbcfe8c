"""`buffer_cache`."""

from collections import Counter
from itertools import accumulate

from pyarray._diagnosis import trend
from pyarray._diagnosis.history import History
from pyarray._diagnosis.report import Finding, LeakKind
from pyarray._diagnosis.series import Series
from pyarray._inspection.sample import Request

_LEAST_CACHE = 4 << 20
_LEAST_SIZES = 6  # A few requests of different sizes each leave buffers behind, once.


def buffer_cache(history: History) -> Finding | None:
    pool, active = history.total("pool_bytes"), history.total("active_bytes")
    # A cache that filled once and then stood still only rides on what else grows.
    spare = [total - most for total, most in zip(pool, accumulate(active, max), strict=True)]
    grown = history.growth(pool, _LEAST_CACHE) - (max(active) - active[0])
    if grown < _LEAST_CACHE or not history.growth(spare, _LEAST_CACHE // 2):
        return None
    request = _most_varied(history)
    if history.dated:
        doubtful = not request or request.in_library
        if len(trend.rises(pool)) < _LEAST_SIZES or not trend.keeps_pace(pool, history.times):
            return None
        # A library that keeps no more than it has needed at once is only reusing its buffers.
        if doubtful and grown < 2 * history.final.totals.peak_bytes:
            return None
    site, stack = (request.site, request.stack) if request else (None, None)
    fix = (
        "allocate once at the full size and write into it, or pad to a few sizes; or else call "
        "mx.clear_cache() after each request, or mx.set_cache_limit()"
    )
    detail = "MLX keeps freed buffers for reuse, and new sizes never match them"
    return Finding(LeakKind.BUFFER_CACHE, None, site, grown, detail, fix, _stack=stack)


def _most_varied(history: History) -> Request | None:
    """The line that asked for the most bytes in sizes that it had not asked for before."""
    asked = Counter[str]()
    lines: dict[str, tuple[Request, set[int]]] = {}
    for request in (r for sample in history.samples for r in sample.requests or ()):
        first, sizes = lines.setdefault(request.site, (request, set[int]()))
        if request.bytes not in sizes and request.bytes != first.bytes:
            asked[request.site] += request.bytes
        sizes.add(request.bytes)
    if not asked:
        return None
    # Later lines work on what the first one made, and their results are as large.
    return next(lines[site][0] for site in lines if 2 * asked[site] > max(asked.values()))


def with_cache(findings: list[Finding], cache: Finding, resized: list[Series]) -> list[Finding]:
    """An array that is replaced by ever larger ones fills the cache: one cause, the larger name."""
    holders = [series.holder for series in resized if cache.site in (series.site, None)]
    same = [finding for finding in findings if finding.holder in holders]
    if sum(finding.bytes for finding in same) >= cache.bytes:
        return findings
    if same:
        cache.detail += f"; {same[0].holder} is replaced by ever larger arrays"
    return [*(finding for finding in findings if finding not in same), cache]
