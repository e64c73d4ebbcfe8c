"""One small rule for each kind of growth."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from operator import sub

from pyarray._inspection import wording
from pyarray._inspection.finder import RANDOM_STATE
from pyarray._inspection.sample import Holder, Sample, by_holder, container
from pyarray._inspection.wording import counted, size

from . import trend
from .history import LEAST_BYTES, History, Series, join
from .report import Finding, LeakKind, LeakReport
from .timeline import Timeline

_LEAST_CACHE = 4 << 20
_NODE_BYTES = 400  # About what one pending operation takes on the host.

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


def _held(history: History, fork: int | None, series: Series) -> Finding:
    """The finding for one growing holder."""
    arrays, buffers, nbytes = (
        history.rise(series, f) for f in ("arrays", "buffer_bytes", "nbytes")
    )
    opaque = history.rise(series, "opaque")
    nodes = history.grows(series, "pending_nodes")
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
    if nodes and buffers <= max(LEAST_BYTES, trend.rise(history.total("unowned_bytes"))):
        detail = counted(nodes, "pending operation", signed=True)
        return finding(LeakKind.PENDING_GRAPH, _evaluate(holder), nodes * _NODE_BYTES, detail)
    if widened := history.promoted(series):
        fix = "cast the other operand to these arrays' dtype: one float32 array promotes the result"
        return finding(LeakKind.DTYPE_PROMOTION, fix, widened, "the same elements in a wider dtype")
    if buffers > 2 * nbytes and buffers - nbytes >= LEAST_BYTES:
        fix = "copy the part you keep, with mx.contiguous() and mx.eval(), or call pa.compact()"
        return finding(
            LeakKind.OVERSIZED_VIEW, fix, detail=f"{detail} that use {size(nbytes)} of it"
        )
    return finding(
        LeakKind.GROWING_CONTAINER,
        "drop old entries or bound it; for a scalar, keep .item() instead",
    )


def _evaluate(holder: str) -> str:
    name = holder.partition("[*]")[0].rpartition(" -> ")[2]
    return f"evaluate it each step: mx.eval({name})"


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
    # By what a trace typically adds, since imports and libraries take host memory too.
    kept = trend.floor(history.total("host_bytes"))
    seen = [sum(compiled.traces for compiled in sample.compiled) for sample in history.samples]
    steps = [(b - a, m - n) for (a, n), (b, m) in pairwise(zip(kept, seen, strict=False)) if m > n]
    rates = sorted(rise / n for rise, n in steps) or [0]
    host = rates[(len(rates) - 1) // 2] * sum(n for _, n in steps)
    counts: dict[str, list[int]] = defaultdict(lambda: [0] * len(history.samples))
    holders = {}
    for i, sample in enumerate(history.samples):
        for compiled in sample.compiled:
            counts[compiled.site][i] = compiled.traces
            if compiled.site not in holders or not compiled.holder.endswith("()"):
                holders[compiled.site] = compiled.holder  # A path, if it ever had one.
    growing = {site: n for site, values in counts.items() if (n := history.growth(values, 2))}
    for site, traces in growing.items():
        share, detail = (
            traces / sum(growing.values()),
            f"traced again {counted(traces, 'time')} or more",
        )
        if unowned:
            fix = (
                "pass the arrays that it reads as arguments or in inputs=: each trace keeps its own"
            )
            yield Finding(
                LeakKind.COMPILE_CAPTURE, holders[site], site, int(unowned * share), detail, fix
            )
        elif host * share >= history.least("bytes"):
            fix = "pass changing numbers as arrays, and pad changing shapes or use shapeless=True"
            yield Finding(
                LeakKind.COMPILE_RETRACE, holders[site], site, int(host * share), detail, fix
            )


def _unread_graphs(history: History) -> Iterator[Finding]:
    """Where graphs cannot be read: arrays that stay pending while memory with no owner grows."""
    unowned = history.beyond_doubt("unowned_bytes")
    grown = unowned or history.beyond_doubt("host_bytes")
    suspects = []
    for leaf in history.leaves if grown else ():
        late = leaf.groups[len(history.times) // 2 : len(history.times)]
        unread = sum(bool(now) and now[0].pending_nodes is None for now in late)
        if unread >= max(2, len(late) - 1) and leaf.holder != RANDOM_STATE[0].text:
            suspects.append(leaf)
    # An array that no line has touched while we watched is just lazy, unless it is the only one.
    for leaf in suspects if len(suspects) == 1 else (leaf for leaf in suspects if leaf.site):
        detail, amount = "always pending; its graph was not read", 0 if unowned else grown
        fix = _evaluate(leaf.holder)
        yield Finding(LeakKind.PENDING_GRAPH, leaf.holder, leaf.site, amount, detail, fix)


def _buffer_cache(history: History) -> Iterator[Finding]:
    # A buffer moves between the two, so only their sum is steady in the middle of a step.
    pool = [sample.totals.active_bytes + sample.totals.cache_bytes for sample in history.samples]
    active = history.total("active_bytes")
    grown = history.growth(pool, _LEAST_CACHE) - (max(active) - min(active))
    # A cache that filled once and then stood still only rides on what else grows.
    spare = list(map(sub, pool, accumulate(active, max)))
    if grown >= _LEAST_CACHE and history.growth(spare, _LEAST_CACHE // 2):
        detail = "MLX keeps freed buffers for reuse, and new sizes never match them"
        fix = "call mx.clear_cache() after each request, or bound it with mx.set_cache_limit()"
        yield Finding(LeakKind.BUFFER_CACHE, None, None, grown, detail, fix)


def _findings(history: History) -> list[Finding]:
    findings, owners, resized = [], [], False
    for fork, series in history.growing():
        findings.append(finding := _held(history, fork, series))
        if history.multiplies(series, "opaque") or history.grows(series, "pending_nodes"):
            owners.append(finding)
        resized |= fork is None and finding.kind != LeakKind.PENDING_GRAPH
    findings += _cycles(history)
    # Arrays that keep getting larger leave their old buffers in the cache: one cause, one finding.
    findings += () if resized else _buffer_cache(history)

    # Memory that no array owns goes to the growing graphs and opaque holders, or else to traces.
    unowned = history.unowned
    retraces = list(_retraces(history, 0 if owners else unowned))
    if not owners and not retraces:
        findings += (owners := list(_unread_graphs(history)))
    for owner in owners:
        owner.bytes += unowned // len(owners)
    if not owners and not retraces and history.beyond_doubt("unowned_bytes"):
        detail = "active memory that no array, pending graph or compiled function accounts for"
        fix = "look for an extension or another framework that holds MLX buffers"
        findings.append(Finding(LeakKind.UNEXPLAINED, None, None, unowned, detail, fix))
    return findings + retraces


def _transient(history: History, findings: Sequence[Finding]) -> list[Holder]:
    by_container = defaultdict(list)
    for leaf in history.leaves:
        if leaf.last[0].via[0] != "unknown":
            by_container[container(leaf.last[0])].append(leaf)
    active = history.total("active_bytes")
    found = []
    for series in map(join, by_container.values()):
        values = history.held(series["buffer_bytes"])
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
    period = counted(steps, "step") if steps else f"{samples[-1].seconds:.2f} s"
    findings = sorted(_findings(history), key=lambda finding: -finding.bytes)
    for finding in findings:
        finding.bytes_per_step = finding.bytes / steps if steps else None
        finding.period = f"{'still growing' if stepped else 'still held'} after {period}"
    final, ignored = history.final, list(ignore)
    return LeakReport(
        [finding for finding in findings if not finding.matches(ignored)],
        [] if stepped else _transient(history, findings),
        by_holder(final.groups),
        final.totals,
        period,
        wording.notes(final.groups),
        _groups=final.groups,
        _timeline=timeline,
    )
