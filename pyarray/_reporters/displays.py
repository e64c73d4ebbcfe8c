"""Rich displays for notebooks. They take their colours from the page, so any theme suits."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

import mlx.core as mx

from pyarray._arrays import freed
from pyarray._arrays.array import Array
from pyarray._arrays.graph import buffer_size
from pyarray._base.dtypes import dtype_name
from pyarray._base.text import format_shape
from pyarray._base.views import as_html
from pyarray._diagnosis.cluster import Cluster
from pyarray._diagnosis.report import Finding, LeakReport
from pyarray._inspection import wording
from pyarray._inspection.sample import Holder, Memory
from pyarray._inspection.snapshot import Diff, HeldArray, Snapshot
from pyarray._inspection.stacks import Call, chain
from pyarray._inspection.wording import counted, size
from pyarray._lifetime.sweep import SweepResult, Swept
from pyarray._peaks.records import Estimate, HeldAtPeak, Peak, Temporary

from .markup import Html, asset, tag
from .table import ROWS, LiveArrays, amount, kind, left_out, pending_bytes, traits
from .variables import Listing, Variable, variables

Parts = list[Html]
F = TypeVar("F", bound=Callable[..., Parts])

_PEAK_ROWS = 8


def _display(cls: type) -> Callable[[F], F]:
    def register(parts: F) -> F:
        as_html.register(cls, lambda obj: str(_framed(parts(obj))))
        return parts

    return register


def _framed(parts: Parts) -> Html:
    # The classes keep MathJax from reading a name with dollar signs as a formula.
    return tag("div.pyarray.tex2jax_ignore.mathjax_ignore", _style(), *parts)


@functools.cache
def _style() -> Html:
    return tag("style", asset("display.css"))


def _row(element: str, shown: str, share: float, name: str, *notes: str) -> Html:
    shape = "span.pa-bar.pa-fell" if share < 0 else "span.pa-bar"
    bar = tag(shape, style=f"width:{min(1, abs(share)):.1%}")
    note = ", ".join(filter(None, notes))
    # The spaces keep the words apart where styles are dropped, as on GitHub.
    text = tag("span", tag("span.pa-name", name), " ", tag("span.pa-note", note))
    return tag(
        f"{element}.pa-row", tag("span.pa-size", shown), tag("span.pa-track", bar), " ", text
    )


def _notes(texts: Sequence[str]) -> Parts:
    return [tag("div.pa-note", text) for text in texts]


def figures(memory: Memory, signed: bool = False) -> Html:
    shown = {
        "active": size(memory.active_bytes, signed),
        f"held by {counted(memory.arrays, 'array', signed)}": size(memory.reachable_bytes, signed),
        "garbage": memory.garbage_bytes and size(memory.garbage_bytes, signed),
        "owned by no array": size(memory.unowned_bytes, signed),
        "perhaps in flight": memory.in_flight_bytes and size(memory.in_flight_bytes, signed),
        "cache": size(memory.cache_bytes, signed),
        "peak": size(memory.peak_bytes, signed),
        "process": size(memory.process_bytes, signed),
    }
    items = [tag("span", tag("b", value), f" {label} ") for label, value in shown.items() if value]
    return tag("div.pa-figures", *items)


def holders(rows: Sequence[Holder], signed: bool = False) -> Parts:
    most = max((abs(row.bytes) for row in rows), default=0) or 1
    return [
        _row(
            "div",
            size(r.bytes, signed),
            r.bytes / most,
            r.holder,
            counted(r.arrays, "array", signed),
        )
        for r in rows[:ROWS]
    ] + _notes(left_out(len(rows), "holder"))


def _array_row(array: HeldArray, most: int) -> Html:
    shown, share = amount(array.buffer_bytes, pending_bytes(array)), array.buffer_bytes / most
    return _row("div", shown, share, array.holder, kind(array), traits(array))


@_display(LiveArrays)
def _live_arrays(arrays: LiveArrays) -> Parts:
    rows = [
        tag(
            "tr",
            tag("td.pa-size", amount(array.buffer_bytes, pending_bytes(array))),
            tag("td", array.dtype),
            tag("td", format_shape(array.shape)),
            tag("td.pa-name", array.name or array.holder),
            tag("td.pa-note", traits(array, named=False)),
        )
        for array in arrays._first_rows()
    ]
    head = tag(
        "tr", tag("th.pa-size", "size"), *(tag("th", t) for t in ("dtype", "shape", "name", ""))
    )
    return [tag("table.pa-table", head, *rows), *_notes(left_out(len(arrays), "array"))]


def _variable(variable: Variable, most: int, opened: bool) -> Html:
    arrays = variable.arrays
    if len(arrays) == 1:
        return _array_row(arrays[0], most)
    count = counted(len(arrays), "array")
    summary = _row(
        "summary", variable.amount, variable.bytes / most, variable.name, count, variable.note
    )
    rows = [_array_row(array, most) for array in arrays[:ROWS]]
    more = _notes(left_out(len(arrays), "array"))
    return tag("details", summary, *rows, *more, **({"open": ""} if opened else {}))


@_display(Listing)
def _listing(listing: Listing) -> Parts:
    found = listing.variables
    most = max((variable.bytes for variable in found), default=0) or 1
    rows = [_variable(variable, most, listing.opened) for variable in found[:ROWS]]
    return [*rows, *_notes(left_out(len(found), "variable")), figures(listing.totals)]


@_display(Snapshot)
def _snapshot(snapshot: Snapshot) -> Parts:
    listing = Listing(snapshot.totals, variables(snapshot))
    return _listing(listing) + _notes(wording.notes(snapshot.groups))


@_display(Diff)
def _diff(diff: Diff) -> Parts:
    rows = holders(diff.holders, signed=True) or _notes(["No holder changed."])
    return [*rows, figures(diff.totals, signed=True)]


def _fact(label: str, text: str) -> Html:
    return tag("div.pa-fact", tag("span.pa-note", label), " ", tag("span.pa-name", text))


@_display(Finding)
def _finding(finding: Finding, stack: Sequence[Call] = ()) -> Parts:
    head = tag(
        "div", tag("b.pa-kind", finding.kind), " ", tag("b", finding._growth), f", {finding.period}"
    )
    rows = [_fact(label, text) for label, text in finding._facts]
    if stack:
        summary = tag("summary.pa-note", f"The whole stack, {counted(len(stack), 'call')}")
        rows.append(tag("details.pa-stack", summary, *map(_call, stack)))
    return [tag("div.pa-finding", head, *rows)]


def _call(call: Call) -> Html:
    where = tag("div.pa-name.pa-note", f"{call.site} in {call.function}")
    source = tag("code.pa-name", call.source) if call.source else None
    return tag("div.pa-call" if call.in_library else "div.pa-call.pa-users", where, source)


def _temporaries(rows: Sequence[Temporary], most: int) -> Parts:
    shown = [
        _row("div", size(r.bytes), r.bytes / most, r._what, r._where) for r in rows[:_PEAK_ROWS]
    ]
    return shown + _smaller(rows)


def _smaller(rows: Sequence[Temporary | HeldAtPeak]) -> Parts:
    rest = rows[_PEAK_ROWS:]
    total = size(sum(row.bytes for row in rest))
    return _notes([f"and {total} in {counted(len(rest), 'smaller one')}"] if rest else [])


@_display(Estimate)
def _estimate(estimate: Estimate) -> Parts:
    rows = _temporaries(estimate.temporaries, estimate.bytes or 1)
    return [tag("div", tag("b", estimate._headline)), *rows, *_notes(estimate._notes)]


@_display(Peak)
def _peak(peak: Peak) -> Parts:
    most = peak.bytes or 1
    parts = [tag("div.pa-title", peak._headline), *_notes([peak._sums])]
    for held in peak.held[:_PEAK_ROWS]:
        parts.append(
            _row("div", size(held.bytes), held.bytes / most, held.holder, "held", held._note)
        )
    parts += _smaller(peak.held) + _temporaries(peak.temporaries, most)
    return [*parts, *(_fact(*fact) for fact in peak._facts), *_notes(peak.notes)]


def findings(report: LeakReport) -> Parts:
    found = [part for f in report.findings for part in _finding(f, chain(report._calls, f._stack))]
    return found or [tag("div.pa-finding.pa-clean", f"No lasting growth in {report.period}.")]


def besides_findings(report: LeakReport) -> Parts:
    parts = []
    if report.transient:
        parts += [tag("div.pa-title", "Transient, given back"), *holders(report.transient)]
    if report.peak:
        parts += _peak(report.peak)
    if report.at_exit:
        parts += [tag("div.pa-title", "Still held at exit"), *holders(report.at_exit)]
    return parts + _notes(report.notes)


@_display(LeakReport)
def _report(report: LeakReport) -> Parts:
    largest = tag("details", tag("summary.pa-title", "Largest holders"), *holders(report.holders))
    return [*findings(report), *besides_findings(report), largest, figures(report.totals)]


def cluster(found: Cluster) -> Parts:
    most = max(report.totals.active_bytes for report in found.ranks) or 1
    rows = [
        _row(
            "div",
            size(active := r.totals.active_bytes),
            active / most,
            f"rank {r.rank}",
            r._summary,
        )
        for r in found.ranks
    ]
    return [
        tag(
            "div.pa-finding" if found.growing else "div.pa-finding.pa-clean",
            tag("b", found.headline),
        ),
        *rows,
    ]


def _swept(title: str, arrays: Sequence[Swept]) -> Html:
    most = max(array.nbytes for array in arrays) or 1
    rows = [
        _row(
            "div",
            size(a.nbytes),
            a.nbytes / most,
            a.name or "unnamed",
            f"{a.dtype} {format_shape(a.shape)}",
        )
        for a in sorted(arrays, key=lambda array: -array.nbytes)[:ROWS]
    ]
    return tag("details", tag("summary", title), *rows, *_notes(left_out(len(arrays), "array")))


@_display(SweepResult)
def _sweep(result: SweepResult) -> Parts:
    parts = [tag("div", tag("b", result._headline))]
    if result.freed:
        parts.append(_swept("The arrays", result.freed))
    for reason, count in Counter(array.reason for array in result.skipped).items():
        same = [array for array in result.skipped if array.reason == reason]
        parts.append(_swept(f"{count:,} skipped: {reason}", same))
    return parts + _notes(result._left)


@_display(Array)
def _array(array: Array) -> Parts:
    if not array.valid:
        return [tag("div.pa-finding", freed.fate(array))]
    pending = buffer_size(array) is None
    facts = [f"{dtype_name(array.dtype)} {format_shape(array.shape)}", size(array.nbytes)]
    if array.pins:
        facts.append(counted(array.pins, "pin"))
    if pending:
        facts.append("pending")
    head = tag(
        "div", tag("b.pa-name", array.name or "Array"), " ", tag("span.pa-note", ", ".join(facts))
    )
    lines = [] if pending else mx.array.__repr__(mx.array.__copy__(array)).splitlines()
    return [head, tag("pre", *(part for line in lines for part in (line, Html("\n"))))]
