"""From samples to a report: each rule's findings, with one for each cause."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from pyarray._inspection import wording
from pyarray._inspection.sample import (
    Holder,
    Sample,
    by_holder,
    by_holder_with_sites,
    container,
)
from pyarray._inspection.wording import counted, size

from . import trend
from .history import LEAST_BYTES, History
from .report import Finding, LeakKind, LeakReport
from .rules.cache import buffer_cache, with_cache
from .rules.cycles import cycles
from .rules.graphs import as_one, unread_graphs
from .rules.holders import excuse, held
from .rules.traces import retraces
from .series import Series, join
from .timeline import Timeline

_LEAST_AT_EXIT = 1 << 10
_MOST_NOTES = 5


def _findings(history: History) -> tuple[list[Finding], list[tuple[Series, str]]]:
    """The findings, and the holders that grew for a good reason."""
    findings, excused, graphs, owners, resized = [], [], [], [], []
    for fork, series in history.growing():
        if fork is None and trend.rise(series["buffer_bytes"]):
            resized.append(series)
        if reason := excuse(history, series):
            excused.append((series, reason))
            continue
        finding = held(history, fork, series)
        if finding.kind == LeakKind.PENDING_GRAPH:
            graphs.append((finding, series))
        else:
            findings.append(finding)
            if history.multiplies(series, "opaque") or history.multiplies(series, "pending"):
                owners.append(finding)
    findings += cycles(history)
    if cache := buffer_cache(history):
        findings = with_cache(findings, cache, resized)

    # Memory that no array owns goes to the growing graphs and opaque holders, or else to traces.
    is_claimed = (
        graphs or owners or any(history.multiplies(series, "pending") for series, _ in excused)
    )
    traced = list(retraces(history, 0 if is_claimed else history.unowned))
    if not is_claimed and not traced:
        graphs = list(unread_graphs(history))
        if not graphs and history.beyond_doubt("unowned_bytes"):
            detail = "active memory that no array, pending graph or compiled function accounts for"
            fix = "look for an extension or another framework that holds MLX buffers"
            findings.append(Finding(LeakKind.UNEXPLAINED, None, None, history.unowned, detail, fix))
    if graphs:
        findings.append(graph := as_one(graphs))
        owners.append(graph)
    for owner in owners:
        owner.bytes += history.unowned // len(owners)
    return findings + traced, excused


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
        final.totals.with_work_in_flight() if final.in_flight else final.totals,
        period,
        _notes(excused) + wording.notes(final.groups),
        at_exit=[holder for holder in at_exit if holder.bytes >= _LEAST_AT_EXIT],
        _groups=final.groups,
        _samples=samples,
        _timeline=timeline,
    )
