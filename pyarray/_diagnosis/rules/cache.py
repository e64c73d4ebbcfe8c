"""`buffer_cache`: freed buffers of sizes that are never asked for again."""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from pyarray._base.text import size
from pyarray._diagnosis import trend
from pyarray._diagnosis.holder_series import Suspect
from pyarray._diagnosis.report import Finding, LeakKind
from pyarray._diagnosis.series import Evidence
from pyarray._records.sample import CPU_CACHE_LIMIT, Ledger, Request, Row
from pyarray._records.sums import grouped, whole

from .claims import Case, Claim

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


def _is_small(limit: int | None, evidence: Evidence) -> bool:
    """Whether a limit on the cache is low enough to count as one of the fixes."""
    return limit is not None and limit <= max(_SMALL_LIMIT, evidence.final.totals.peak_bytes)


def changing_sizes(case: Case) -> Iterator[Claim]:
    evidence = case.evidence
    pool, active = evidence.total("pool_bytes"), evidence.total("active_bytes")
    # A cache that filled once and then stood still only rides on what else grows.
    spare = [total - most for total, most in zip(pool, accumulate(active, max), strict=True)]
    grown = trend.rise(pool) - (max(active) - active[0]) - case.claimed_cache_bytes
    if grown < _LEAST_CACHE or _is_small(evidence.final.cache_limit, evidence):
        return
    request = _most_varied(evidence.ledgers)
    if not (_is_filling(evidence, pool, spare) or _has_filled(evidence, spare, request)):
        return
    if _is_small(_unseen_limit(evidence, spare, request), evidence):
        return
    # A program that keeps no more than it has needed at once may only be reusing its buffers.
    is_modest = grown < 2 * evidence.final.totals.peak_bytes
    if evidence.standard.allows_filling and is_modest and (not request or request.in_library):
        return
    # An array that is replaced by ever larger ones fills the cache: one cause, the larger name.
    resized = [s for s in case.leaking if s.fork is None and _is_from(s, request)]
    if sum(trend.rise(suspect["buffer_bytes"]) for suspect in resized) >= grown:
        return
    detail = "MLX keeps freed buffers for reuse, and new sizes never match them"
    detail += f"; {resized[0].holder} is replaced by ever larger arrays" if resized else ""
    fix = (
        "allocate once at the full size and write into it, or pad to a few sizes; or else call "
        "mx.clear_cache() after each request, or mx.set_cache_limit()"
    )
    yield Claim(_verdict(evidence, grown, request, detail, fix), resized, grown)


def _is_filling(evidence: Evidence, pool: list[int], spare: list[int]) -> bool:
    times, sizes = evidence.times, evidence.standard.least_sizes
    if not evidence.growth(pool, _LEAST_CACHE, times, sizes):
        return False
    is_steady = trend.keeps_pace(pool, times) or not evidence.standard.allows_filling
    return is_steady and bool(evidence.growth(spare, _LEAST_CACHE // 2, times))


def _has_filled(evidence: Evidence, spare: list[int], request: Request | None) -> bool:
    """Whether it grew steadily until it met its limit, or until the program did something else."""
    filling = spare[: _end_of_filling(spare)]
    if not request or not trend.repeated(filling, _LEAST_CACHE, _RISES_TO_FILL):
        return False
    if not trend.keeps_pace(filling, evidence.times):
        return False
    earlier, later = _sizes_before_and_after(evidence, len(filling), request)
    if _are_mostly_new(later, earlier):
        return True
    is_large = spare[-1] >= evidence.final.totals.peak_bytes
    return is_large and (not later & earlier or len(trend.rises(filling)) >= _MANY_SIZES)


def _unseen_limit(evidence: Evidence, spare: list[int], request: Request | None) -> int | None:
    """Return the limit that the program must have set before it was watched, if there is one.

    The sign is a cache that stopped growing while new sizes kept coming, and not at MLX's default.
    """
    if evidence.final.cache_limit is not None or not request:
        return None
    earlier, later = _sizes_before_and_after(evidence, _end_of_filling(spare), request)
    level = max(evidence.total("cache_bytes"))
    is_default = abs(level - CPU_CACHE_LIMIT) < CPU_CACHE_LIMIT / 4
    return level if _are_mostly_new(later, earlier) and not is_default else None


def _end_of_filling(spare: list[int]) -> int:
    return next((i for i, n in enumerate(spare, 1) if n >= _FULL * spare[-1]), len(spare))


def _sizes_before_and_after(evidence: Evidence, index: int, line: Request) -> list[set[int]]:
    """Return the sizes that a line asked for before the ledger of this index, and from it on."""
    return [
        {r.bytes for ledger in ledgers for r in ledger.requests or () if r.site == line.site}
        for ledgers in (evidence.ledgers[:index], evidence.ledgers[index:])
    ]


def _are_mostly_new(later: set[int], earlier: set[int]) -> bool:
    return len(later - earlier) > max(1, len(later) // 2)


def _is_from(suspect: Suspect, request: Request | None) -> bool:
    is_same_line = not request or (suspect.made is not None and suspect.made.site == request.site)
    return is_same_line and trend.rise(suspect["buffer_bytes"]) > 0


def _most_varied(ledgers: list[Ledger]) -> Request | None:
    """The line that asked for the most bytes in sizes that it had not asked for before."""
    asked = Counter[str]()
    lines: dict[str, tuple[Request, set[int]]] = {}
    for request in (r for ledger in ledgers for r in ledger.requests or ()):
        first, sizes = lines.setdefault(request.site, (request, set[int]()))
        if request.bytes not in sizes and request.bytes != first.bytes:
            asked[request.site] += request.bytes
        sizes.add(request.bytes)
    most = max(asked.values(), default=0)
    # Later lines work on what the first one made, and their results are as large.
    return next((lines[site][0] for site in lines if 2 * asked[site] > most > 0), None)


def earlier_models(case: Case) -> Iterator[Claim]:
    """Weights that were dropped and stayed in the cache, beside all that a peak needs."""
    evidence, final = case.evidence, case.evidence.final.totals
    cache = evidence.total("cache_bytes")
    if _is_small(evidence.final.cache_limit, evidence):
        return
    models = grouped(case.holders, lambda each: whole(each.last[0])).values()
    dropped = [row for i in range(1, len(cache)) for each in models for row in _dropped(each, i)]
    weights = sum(row.buffer_bytes for row in dropped)
    varied = _most_varied(evidence.ledgers)
    if varied and any(row.site == varied.site for row in dropped):
        weights = cache[-1]  # More models may have come and gone between two ledgers.
    amount = min(weights, cache[-1], final.pool_bytes - final.peak_bytes)
    if amount >= max(_LEAST_CACHE, _SHARE_OF_PEAK * final.peak_bytes):
        row = max(dropped, key=lambda row: row.buffer_bytes)
        request = Request(row.site, amount, bool(row.in_library), row.stack) if row.site else None
        detail = "MLX keeps the buffers of earlier models, which nothing has asked for again"
        fix = "call mx.clear_cache() after you drop a model"
        yield Claim(_verdict(evidence, amount, request, detail, fix), [], amount)


def _dropped(model: list[Suspect], index: int) -> list[Row]:
    """Return the weights that a model left in the cache just before the ledger of this index.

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
    evidence: Evidence, amount: int, request: Request | None, detail: str, fix: str
) -> Finding | str:
    site, stack = (request.site, request.stack) if request else (None, None)
    if request and request.in_library and evidence.standard.allows_filling:
        return f"{size(amount)} of MLX's buffer cache is of sizes that {site} no longer asks for."
    return Finding(LeakKind.BUFFER_CACHE, None, site, amount, detail, fix, _stack=stack)
