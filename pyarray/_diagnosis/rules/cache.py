"""The rules for `buffer_cache`: freed buffers of sizes that are never asked for again."""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from pyarray._base.text import format_bytes
from pyarray._diagnosis import trend
from pyarray._diagnosis.holder_series import HolderSeries
from pyarray._diagnosis.report import Finding, LeakKind
from pyarray._diagnosis.series import Series
from pyarray._records.sample import CPU_CACHE_LIMIT, Request, Row, Sample
from pyarray._records.sums import grouped, whole

from .claims import Claim, Unclaimed

_LEAST_CACHE = 4 << 20
# A cache is full once it has this share of its last size.
_FULL = 0.95
# One that filled in fewer rises than the first did so once. One that took the second is of more
# than a few sizes, even if they come round again.
_RISES_TO_FILL, _MANY_SIZES = 6, 12
# Earlier models count from this share of the peak.
_SHARE_OF_PEAK = 1 / 4
# A limit on the cache is small up to this size, or up to the program's peak if that is more.
_SMALL_LIMIT = 128 << 20


def _is_small(limit: int | None, series: Series) -> bool:
    """Whether a limit on the cache is low enough to count as one of the fixes."""
    return limit is not None and limit <= max(_SMALL_LIMIT, series.final.totals.peak_bytes)


def changing_sizes(unclaimed: Unclaimed) -> Iterator[Claim]:
    series = unclaimed.series
    pool, active = series.total("pool_bytes"), series.total("active_bytes")
    # A cache that filled once and then stood still only rides on what else grows.
    spare = [total - most for total, most in zip(pool, accumulate(active, max), strict=True)]
    grown = trend.rise(pool) - (max(active) - active[0]) - unclaimed.claimed_cache_bytes
    if grown < _LEAST_CACHE or _is_small(series.final.cache_limit, series):
        return
    request = _most_varied(series.samples)
    if not (_is_filling(series, pool, spare) or _has_filled(series, spare, request)):
        return
    if _is_small(_unseen_limit(series, spare, request), series):
        return
    # A program that keeps no more than it has needed at once may only be reusing its buffers.
    is_modest = grown < 2 * series.final.totals.peak_bytes
    if series.thresholds.allows_filling and is_modest and (not request or request.in_library):
        return
    # An array that is replaced by ever larger ones fills the cache: one cause, the larger name.
    resized = [s for s in unclaimed.leaking if s.fork is None and _is_from(s, request)]
    if sum(trend.rise(holder["buffer_bytes"]) for holder in resized) >= grown:
        return
    detail = "MLX keeps freed buffers for reuse, and new sizes never match them"
    detail += f"; {resized[0].name} is replaced by ever larger arrays" if resized else ""
    fix = (
        "allocate once at the full size and write into it, or pad to a few sizes; or else call "
        "mx.clear_cache() after each request, or mx.set_cache_limit()"
    )
    yield Claim(_verdict(series, grown, request, detail, fix), resized, grown)


def _is_filling(series: Series, pool: list[int], spare: list[int]) -> bool:
    times, sizes = series.times, series.thresholds.least_sizes
    if not series.growth(pool, _LEAST_CACHE, times, sizes):
        return False
    is_steady = trend.keeps_pace(pool, times) or not series.thresholds.allows_filling
    return is_steady and bool(series.growth(spare, _LEAST_CACHE // 2, times))


def _has_filled(series: Series, spare: list[int], request: Request | None) -> bool:
    """Whether the cache grew steadily until it met its limit, or until the program moved on."""
    filling = spare[: _end_of_filling(spare)]
    if not request or not trend.repeated(filling, _LEAST_CACHE, _RISES_TO_FILL):
        return False
    if not trend.keeps_pace(filling, series.times):
        return False
    earlier, later = _sizes_before_and_after(series, len(filling), request)
    if _are_mostly_new(later, earlier):
        return True
    is_large = spare[-1] >= series.final.totals.peak_bytes
    return is_large and (not later & earlier or len(trend.rises(filling)) >= _MANY_SIZES)


def _unseen_limit(series: Series, spare: list[int], request: Request | None) -> int | None:
    """Return the limit that the program must have set before it was watched, if there is one.

    The sign is a cache that stopped growing while new sizes kept coming, and not at MLX's default.
    """
    if series.final.cache_limit is not None or not request:
        return None
    earlier, later = _sizes_before_and_after(series, _end_of_filling(spare), request)
    level = max(series.total("cache_bytes"))
    is_default = abs(level - CPU_CACHE_LIMIT) < CPU_CACHE_LIMIT / 4
    return level if _are_mostly_new(later, earlier) and not is_default else None


def _end_of_filling(spare: list[int]) -> int:
    return next((i for i, n in enumerate(spare, 1) if n >= _FULL * spare[-1]), len(spare))


def _sizes_before_and_after(series: Series, index: int, line: Request) -> list[set[int]]:
    """Return the sizes that a line asked for before the sample of this index, and from it on."""
    return [
        {r.bytes for sample in samples for r in sample.requests if r.site == line.site}
        for samples in (series.samples[:index], series.samples[index:])
    ]


def _are_mostly_new(later: set[int], earlier: set[int]) -> bool:
    return len(later - earlier) > max(1, len(later) // 2)


def _is_from(holder: HolderSeries, request: Request | None) -> bool:
    is_same_line = not request or (holder.made is not None and holder.made.site == request.site)
    return is_same_line and trend.rise(holder["buffer_bytes"]) > 0


def _most_varied(samples: list[Sample]) -> Request | None:
    """Return the request of the line that asked for the most bytes in sizes new to it."""
    asked = Counter[str]()
    lines: dict[str, tuple[Request, set[int]]] = {}
    for request in (r for sample in samples for r in sample.requests):
        first, sizes = lines.setdefault(request.site, (request, set[int]()))
        if request.bytes not in sizes and request.bytes != first.bytes:
            asked[request.site] += request.bytes
        sizes.add(request.bytes)
    most = max(asked.values(), default=0)
    # Later lines work on what the first one made, and their results are as large.
    return next((lines[site][0] for site in lines if 2 * asked[site] > most > 0), None)


def earlier_models(unclaimed: Unclaimed) -> Iterator[Claim]:
    """Find dropped weights that stayed in MLX's cache, on top of all that the peak needs."""
    series, final = unclaimed.series, unclaimed.series.final.totals
    cache = series.total("cache_bytes")
    if _is_small(series.final.cache_limit, series):
        return
    models = grouped(unclaimed.holders, lambda each: whole(each.last[0])).values()
    dropped = [row for i in range(1, len(cache)) for each in models for row in _dropped(each, i)]
    weights = sum(row.buffer_bytes for row in dropped)
    varied = _most_varied(series.samples)
    if varied and any(row.site == varied.site for row in dropped):
        weights = cache[-1]  # More models may have come and gone between two samples.
    amount = min(weights, cache[-1], final.pool_bytes - final.peak_bytes)
    if amount >= max(_LEAST_CACHE, _SHARE_OF_PEAK * final.peak_bytes):
        row = max(dropped, key=lambda row: row.buffer_bytes)
        request = Request(row.site, amount, bool(row.in_library), row.stack) if row.site else None
        detail = "MLX keeps the buffers of earlier models, which nothing has asked for again"
        fix = "call mx.clear_cache() after you drop a model"
        yield Claim(_verdict(series, amount, request, detail, fix), [], amount)


def _dropped(model: list[HolderSeries], index: int) -> list[Row]:
    """Return the weights that a model left in the cache just before the sample of this index.

    Most of its arrays must have gone: a module may also outgrow one of many, such as a KV cache.
    New weights of the same size reuse the buffers of the old.
    """
    pairs = [part.rows[index - 1 : index + 1] for part in model]
    gone = [(before, now) for before, now in pairs if _are_weights_gone(before, now)]
    if 2 * _sum("arrays", *(b for b, _ in gone)) <= _sum("arrays", *(b for b, _ in pairs)):
        return []
    return [
        r for before, now in gone if _sum("nbytes", before) != _sum("nbytes", now) for r in before
    ]


def _are_weights_gone(before: list[Row], now: list[Row]) -> bool:
    are_weights = all(row.is_weights and row.oldest for row in before)
    return are_weights and {row.oldest for row in before}.isdisjoint(row.oldest for row in now)


def _sum(figure: str, *groups: list[Row]) -> int:
    return sum(getattr(row, figure) for rows in groups for row in rows)


def _verdict(
    series: Series, amount: int, request: Request | None, detail: str, fix: str
) -> Finding | str:
    site, stack = (request.site, request.stack) if request else (None, None)
    if request and request.in_library and series.thresholds.allows_filling:
        return (
            f"{format_bytes(amount)} of MLX's buffer cache is of sizes that {site} no longer asks "
            "for."
        )
    return Finding(LeakKind.BUFFER_CACHE, (), site, amount, detail, fix, _stack=stack)
