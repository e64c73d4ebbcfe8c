"""Memory over time: stacked by holder for one program, and a line for each rank."""

from itertools import cycle
from typing import Any

from pyarray._diagnosis.cluster import Cluster
from pyarray._diagnosis.report import LeakKind, LeakReport
from pyarray._diagnosis.timeline import Span, Spans, Timeline, buckets, by_name
from pyarray._inspection.wording import size

from .bands import Band, growing_and_other, grows, moments, totals
from .style import BLUE, GREEN, GREY, ORANGE, PALETTE, UNOWNED, figure, label, rgba, unit_for

Trace = dict[str, Any]

_MARKS = 100
_BRIGHT = PALETTE[1:]
_MUTED = ["#6f97c9", "#a3bbd9", "#8f93b8", "#86a8b0", "#b5b2a8"]
# Heights in pixels.
_WHOLE, _UPPER, _LOWER, _GAP, _LANE, _MARGINS, _LEGEND_ENTRY = 260, 220, 130, 24, 22, 70, 12
# Less does not earn a panel.
_LEAST_GROWTH = 64 << 10


def _line(name: str, times: list[float], values: list[int], scale: int) -> Trace:
    y, hover = [value / scale for value in values], list(map(size, values))
    trace = {"type": "scatter", "mode": "lines", "name": label(name, 40), "x": times, "y": y}
    return trace | {"text": hover, "hovertemplate": "%{text}"}


def _areas(bands: list[tuple[Band, str]], times: list[float], scale: int, axis: str) -> list[Trace]:
    return [
        _line(band.name, times, band.values, scale)
        | {"line": {"color": colour, "width": 0}, "fillcolor": rgba(f"{colour}b0")}
        | {"yaxis": axis, "stackgroup": axis, "legendgroup": band.name}
        for band, colour in bands
    ]


def timeline(report: LeakReport) -> Any:
    """Where the rest would flatten what grows, that has a panel and a scale of its own."""
    line, samples = report._timeline, moments(report)
    times = [sample.step if line.unit == "steps" else sample.seconds for sample in samples]
    growing, other = growing_and_other(report)
    unowned = Band(UNOWNED, [sample.totals.unowned_bytes for sample in samples])
    cache = Band("cache", [sample.totals.cache_bytes for sample in samples])
    rising = list(zip(growing, cycle(_BRIGHT)))
    top = max(point.totals.pool_bytes for point in line.points)
    scale, unit = unit_for(top)
    stacked = [*zip(other, cycle(_MUTED)), *rising, (unowned, ORANGE), (cache, GREY)]
    traces = _areas(stacked, times, scale, "y") + _counters(line, top, scale)
    lanes = _lanes(line)
    # From the bottom up, each with its height.
    panels: list[tuple[str, int, Trace]] = [("yaxis", _WHOLE, {"ticksuffix": unit})]
    if grows(unowned.values):
        rising.append((unowned, ORANGE))
    if any(finding.kind == LeakKind.BUFFER_CACHE for finding in report.findings):
        rising.append((cache, GREY))
    growth = max(totals([band for band, _ in rising]), default=0)
    if _LEAST_GROWTH <= growth < top / 2:
        scale, small_unit = unit_for(growth)
        traces += [area | {"showlegend": False} for area in _areas(rising, times, scale, "y3")]
        panels = [
            ("yaxis", _LOWER, {"ticksuffix": unit, "title": _title("everything")}),
            ("yaxis3", _UPPER, {"ticksuffix": small_unit, "title": _title("what grows")}),
        ]
    if lanes:
        style: Trace = {"type": "category", "showgrid": False, "fixedrange": True}
        panels.insert(0, ("yaxis2", _LANE * len(lanes), style))
    height, axes = _laid_out(panels)
    return figure(
        traces + lanes,
        height + _MARGINS + _LEGEND_ENTRY * len(stacked),
        hovermode="x unified",
        barmode="overlay",
        xaxis={
            "title": _title(line.unit),
            "anchor": "y2" if lanes else "y",
            "zeroline": False,
            "autorangeoptions": {"minallowed": 0},
        },
        **axes,
    )


def _title(text: str) -> Trace:
    return {"text": text, "standoff": 14}


def _laid_out(panels: list[tuple[str, int, Trace]]) -> tuple[int, dict[str, Trace]]:
    whole = sum(height + _GAP for _, height, _ in panels) - _GAP
    axes, bottom = {}, 0
    for name, height, style in panels:
        domain = [bottom / whole, (bottom + height) / whole]
        axes[name] = {"domain": domain, "rangemode": "tozero"} | style
        bottom += height + _GAP
    return whole, axes


def _counters(line: Timeline, top: int, scale: int) -> list[Trace]:
    """These keep every high and low of a long run, which the holders' fewer samples can miss."""
    times = [point.seconds for point in line.points]
    active = [point.totals.active_bytes for point in line.points]
    peaks = [point.totals.peak_bytes for point in line.points]
    return [
        _line("active", times, active, scale) | {"line": {"color": GREY, "width": 1}},
        _line("peak", times, peaks, scale)
        | {"line": {"color": GREY, "width": 1, "dash": "dot"}}
        # A peak from long before would flatten the rest.
        | {"visible": max(peaks) <= 2 * top or "legendonly"},
    ]


def _lanes(line: Timeline) -> list[Trace]:
    lanes = [_scopes(name, spans) for name, spans in by_name(line.spans).items()]
    if marks := [bucket[0] for bucket in buckets(line.marks, _MARKS)]:
        lanes.append(
            {
                "type": "scatter",
                "mode": "markers",
                "x": [mark.seconds for mark in marks],
                "y": ["marks "] * len(marks),
                "hovertext": [label(mark.mark or "mark") for mark in marks],
                "marker": {"symbol": "line-ns-open", "size": 11, "color": PALETTE[2]},
            }
        )
    return [lane | {"yaxis": "y2", "showlegend": False, "hoverinfo": "text"} for lane in lanes]


def _scopes(name: str, spans: list[Span]) -> dict[str, Any]:
    return {
        "type": "bar",
        "orientation": "h",
        "base": [span.seconds for span in spans],
        "x": [span.duration for span in spans],
        "y": [label(name, 24)] * len(spans),
        "hovertext": [
            label(s.scope)
            + (f" ({s.times:,} times)" if isinstance(s, Spans) else "")
            + f": {s.duration:.3g} s, {size(s.released_bytes)} released"
            for s in spans
        ],
        "width": 0.6,
        "marker": {"color": rgba(f"{GREEN}80"), "line": {"color": GREEN, "width": 1}},
    }


def ranks(cluster: Cluster) -> Any:
    lines = [report._timeline.points for report in cluster.ranks]
    scale, unit = unit_for(max(point.totals.active_bytes for line in lines for point in line))
    traces = []
    for report, points in zip(cluster.ranks, lines, strict=True):
        times, active = [p.seconds for p in points], [p.totals.active_bytes for p in points]
        colour = {"line": {"color": ORANGE if report.findings else BLUE}}
        traces.append(_line(f"rank {report.rank}", times, active, scale) | colour)
    axes = {"xaxis": {"title": "seconds"}, "yaxis": {"ticksuffix": unit, "rangemode": "tozero"}}
    return figure(traces, 280, hovermode="x unified", **axes)
