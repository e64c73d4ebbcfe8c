"""One small rule for each kind of growth."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise

from pyarray._inspection import wording
from pyarray._inspection.finder import RANDOM_STATE
from pyarray._inspection.sample import (
    Compiled,
    Holder,
    Request,
    Sample,
    by_holder,
    by_holder_with_sites,
    container,
)
from pyarray._inspection.wording import counted, size

from . import fixes, survivors, trend
from .history import LEAST_ARRAYS, LEAST_BYTES, LEAST_ROUNDS, History
from .report import Finding, LeakKind, LeakReport
from .series import Series, join
from .timeline import Timeline

_LEAST_CACHE = 4 << 20
_LEAST_SIZES = 6  # A few requests of different sizes each leave buffers behind, once.
_NODE_BYTES = 400  # About what one pending operation takes on the host.
_LEAST_TRACES, _LEAST_TRACES_IN_STEPS = 8, 2
# A library's caches are mostly bounded, and one that is still filling looks like a leak. So growth
# that no line of the user's leads to must come this many times.
_LEAST_ROUNDS_IN_A_LIBRARY = 12
_LEAST_AT_EXIT = 1 << 10
_MOST_NOTES = 5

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


def _excuse(history: History, series: Series) -> str | None:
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
    if rounds < (_LEAST_ROUNDS_IN_A_LIBRARY if series.in_library else LEAST_ROUNDS):
        return "was filled too few times to judge. Run it for longer"
    return None


def _held(history: History, fork: int | None, series: Series) -> Finding:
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
        return Finding(kind, holder, series.site, amount, detail, fix)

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
        return finding(LeakKind.PENDING_GRAPH, _evaluate([series]), nodes * _NODE_BYTES, detail)
    if widened := history.promoted(series):
        fix = "cast the other operand to these arrays' dtype: one float32 array promotes the result"
        return finding(LeakKind.DTYPE_PROMOTION, fix, widened, "the same elements in a wider dtype")
    if buffers > 2 * nbytes and buffers - nbytes >= LEAST_BYTES:
        fix = "copy the part you keep, with mx.contiguous() and mx.eval(), or call pa.compact()"
        return finding(
            LeakKind.OVERSIZED_VIEW, fix, detail=f"{detail} that use {size(nbytes)} of it"
        )
    if buffers < LEAST_BYTES and arrays >= LEAST_ARRAYS:
        detail += "; few bytes, but Metal caps the number of buffers"
    fix = "drop old entries or bound it; for a scalar, keep .item() instead"
    return finding(LeakKind.GROWING_CONTAINER, fix, detail=detail)


def _evaluate(holders: Iterable[Series]) -> str:
    """Each holder's groups are taken from the last sample in which it had something pending."""
    groups = []
    for series in holders:
        groups += next((now for now in series.groups[::-1] if any(g.pending for g in now)), [])
    return f"evaluate it each step: {fixes.evaluation(groups)}"


def _one_graph(found: list[tuple[Finding, Series]]) -> Finding:
    """One missing `mx.eval` leaves many holders pending."""
    found.sort(key=lambda pair: -pair[0].bytes)
    (finding, _), *others = found
    if others:
        finding.bytes = sum(other.bytes for other, _ in found)
        finding.detail += f", and {counted(len(others), 'other holder')}"
        finding.fix = _evaluate(series for _, series in found)
    return finding


def _cycles(history: History) -> Iterator[Finding]:
    """Garbage rises and falls with the collector, so what counts is how often and how far."""
    by_cycle = defaultdict(list)
    for leaf in history.leaves:
        if leaf.last[0].via[0] == "cycle":
            path = leaf.last[0].path
            by_cycle["".join(path).partition("()")[0] if path[0] == "<cycle>" else path[0]].append(
                leaf
            )
    for series in map(join, by_cycle.values()):
        values, arrays = series["buffer_bytes"], series["arrays"]
        rises = [b - a for a, b in pairwise(arrays) if b > a]
        if (
            len(rises) >= 2
            and max(arrays) >= 3 * min(filter(None, arrays + rises))
            and max(series["nbytes"] + values) >= LEAST_BYTES
        ):
            grown = sum(max(0, b - a) for a, b in pairwise(values))
            detail = f"up to {size(max(values))} waits for the garbage collector"
            fix = "break the cycle (a weakref, or a loop for a recursive closure), or gc.collect()"
            yield Finding(LeakKind.REFERENCE_CYCLE, series.holder, series.site, grown, detail, fix)


def _retraces(history: History, unowned: int) -> Iterator[Finding]:
    """`unowned` is the growth of buffers that nothing else accounts for."""
    seen: dict[str, list[Compiled | None]] = defaultdict(lambda: [None] * len(history.samples))
    for i, sample in enumerate(history.samples):
        for compiled in sample.compiled:
            seen[compiled.site][i] = compiled
    growing = [(n, found) for found in seen.values() if (n := _more_traces(history, found))]
    # Version 1 does not say whether the buffers are those of arrays from outside the traces.
    lost = [sample.lost_captures for sample in history.samples]
    captures = unowned and (None in lost or trend.rise([count or 0 for count in lost]) > 1)
    for traces, found in growing:
        known = [compiled for compiled in reversed(found) if compiled]
        last, share = known[0], traces / sum(n for n, _ in growing)
        # A function's bare name stands in where no path to it was found.
        paths = Counter(c.holder for c in known if not c.holder.endswith("()"))
        holder = paths.most_common(1)[0][0] if paths else last.holder
        if last.operations is None:
            host = int(trend.rise(history.total("host_bytes")) * share)
            if not captures and host < history.least_bytes:
                continue
        else:
            host = last.operations * traces // last.traces * _NODE_BYTES
        if captures:
            kind, amount = LeakKind.COMPILE_CAPTURE, int(unowned * share)
            fix = (
                "pass the arrays that it reads as arguments or in inputs=: each trace keeps its own"
            )
        else:
            kind, amount = LeakKind.COMPILE_RETRACE, host + int(unowned * share)
            fix = "pad its inputs to a few fixed shapes, and pass changing numbers as arrays"
        detail = f"traced again {counted(traces, 'time')}"
        yield Finding(kind, holder, last.call or last.site, amount, detail, fix)


def _more_traces(history: History, found: list[Compiled | None]) -> int:
    counts = [compiled.traces if compiled else 0 for compiled in found]
    grown = history.growth(counts, _LEAST_TRACES_IN_STEPS)
    if not history.dated:
        return grown
    in_library = any(compiled and compiled.in_library for compiled in found)
    least = _LEAST_ROUNDS_IN_A_LIBRARY if in_library else _LEAST_TRACES
    return grown if grown >= least and trend.keeps_pace(counts, history.times) else 0


def _unread_graphs(history: History) -> Iterator[tuple[Finding, Series]]:
    """Where graphs cannot be read: arrays that stay pending while memory with no owner grows."""
    unowned = history.beyond_doubt("unowned_bytes")
    grown = unowned or history.beyond_doubt("host_bytes")
    suspects = []
    for leaf in history.leaves if grown else ():
        late = leaf.groups[len(history.times) // 2 :]
        unread = sum(bool(now) and now[0].pending_nodes is None for now in late)
        if unread >= max(2, len(late) - 1) and leaf.holder != RANDOM_STATE[0].text:
            suspects.append(leaf)
    # An array that no line has touched while we watched is just lazy, unless it is the only one.
    for leaf in suspects if len(suspects) == 1 else (leaf for leaf in suspects if leaf.site):
        detail, amount = "always pending; its graph was not read", 0 if unowned else grown
        fix = _evaluate([leaf])
        yield Finding(LeakKind.PENDING_GRAPH, leaf.holder, leaf.site, amount, detail, fix), leaf


def _buffer_cache(history: History) -> Finding | None:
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
    site = request.site if request else None
    fix = (
        "allocate once at the full size and write into it, or pad to a few sizes; or else call "
        "mx.clear_cache() after each request, or mx.set_cache_limit()"
    )
    detail = "MLX keeps freed buffers for reuse, and new sizes never match them"
    return Finding(LeakKind.BUFFER_CACHE, None, site, grown, detail, fix)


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


def _findings(history: History) -> tuple[list[Finding], list[tuple[Series, str]]]:
    """The findings, and the holders that grew for a good reason."""
    findings, excused, graphs, owners, resized = [], [], [], [], []
    for fork, series in history.growing():
        if fork is None and trend.rise(series["buffer_bytes"]):
            resized.append(series)
        if reason := _excuse(history, series):
            excused.append((series, reason))
            continue
        finding = _held(history, fork, series)
        if finding.kind == LeakKind.PENDING_GRAPH:
            graphs.append((finding, series))
        else:
            findings.append(finding)
            if history.multiplies(series, "opaque") or history.multiplies(series, "pending"):
                owners.append(finding)
    findings += _cycles(history)
    if cache := _buffer_cache(history):
        findings = _with_cache(findings, cache, resized)

    # Memory that no array owns goes to the growing graphs and opaque holders, or else to traces.
    is_claimed = (
        graphs or owners or any(history.multiplies(series, "pending") for series, _ in excused)
    )
    retraces = list(_retraces(history, 0 if is_claimed else history.unowned))
    if not is_claimed and not retraces:
        graphs = list(_unread_graphs(history))
        if not graphs and history.beyond_doubt("unowned_bytes"):
            detail = "active memory that no array, pending graph or compiled function accounts for"
            fix = "look for an extension or another framework that holds MLX buffers"
            findings.append(Finding(LeakKind.UNEXPLAINED, None, None, history.unowned, detail, fix))
    if graphs:
        findings.append(graph := _one_graph(graphs))
        owners.append(graph)
    for owner in owners:
        owner.bytes += history.unowned // len(owners)
    return findings + retraces, excused


def _with_cache(findings: list[Finding], cache: Finding, resized: list[Series]) -> list[Finding]:
    """An array that is replaced by ever larger ones fills the cache: one cause, the larger name."""
    holders = [series.holder for series in resized if cache.site in (series.site, None)]
    same = [finding for finding in findings if finding.holder in holders]
    if sum(finding.bytes for finding in same) >= cache.bytes:
        return findings
    return [*(finding for finding in findings if finding not in same), cache]


def _notes(excused: list[tuple[Series, str]]) -> list[str]:
    sized = [(trend.rise(series["buffer_bytes"]), series, reason) for series, reason in excused]
    sized.sort(key=lambda entry: -entry[0])
    notes = []
    for grown, series, reason in sized[:_MOST_NOTES]:
        arrays = trend.rise(series["arrays"])
        amount = (
            size(grown) if grown >= LEAST_BYTES else f"{size(grown)} in {counted(arrays, 'array')}"
        )
        if series.last[0].via[0] != "unknown":
            notes.append(f"{series.holder} grew by {amount} and {reason}.")
    return notes


def _transient(history: History, findings: Sequence[Finding]) -> list[Holder]:
    by_container = defaultdict(list)
    for leaf in history.leaves:
        if leaf.last[0].via[0] != "unknown":
            by_container[container(leaf.last[0])].append(leaf)
    active = history.total("active_bytes")
    found = []
    for series in map(join, by_container.values()):
        values = series["buffer_bytes"]
        fall = trend.largest_fall(values)
        # A holder also shrinks when its arrays pass to another, but then no memory comes back.
        returned = 2 * LEAST_BYTES <= fall <= 2 * trend.largest_fall(active)
        if returned and all(finding.holder != series.holder for finding in findings):
            found.append(Holder(series.holder, max(series["arrays"]), fall))
    return sorted(found, key=lambda holder: -holder.bytes)


def diagnose(samples: list[Sample], timeline: Timeline, ignore: Iterable[str] = ()) -> LeakReport:
    """On a timeline of steps, each sample was taken between two. Otherwise, at any moment."""
    stepped = timeline.unit == "steps"
    history = History(samples, stepped=stepped)
    steps = history.steps
    if steps:
        period = counted(steps, "step")
    elif history.dated:
        period = counted(samples[-1].evaluations or 0, "evaluation")
    else:
        period = f"{samples[-1].seconds:.2f} s"
    findings, excused = _findings(history)
    findings.sort(key=lambda finding: -finding.bytes)
    for finding in findings:
        finding.bytes_per_step = finding.bytes / steps if steps else None
        finding.period = f"{'still growing' if stepped else 'still held'} after {period}"
    final, ignored = history.final, list(ignore)
    at_exit = by_holder_with_sites(history.end.groups) if history.end else []
    return LeakReport(
        [finding for finding in findings if not finding.matches(ignored)],
        [] if stepped else _transient(history, findings),
        by_holder(final.groups),
        final.totals,
        period,
        _notes(excused) + wording.notes(final.groups),
        at_exit=[held for held in at_exit if held.bytes >= _LEAST_AT_EXIT],
        _groups=final.groups,
        _timeline=timeline,
    )
