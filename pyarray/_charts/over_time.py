"""Memory over time: stacked by holder for one program, and a line for each rank."""

from itertools import cycle
from typing import Any

from pyarray._base.text import format_bytes
from pyarray._records.bands import Band, Bands, totals
from pyarray._records.timeline import Mark, Span, Spans, Timeline, buckets, by_name

from .style import BLUE, GREEN, GREY, ORANGE, PALETTE, UNOWNED, figure, label, rgba, unit_for

Trace = dict[str, Any]

_MARKS, _STEPS, _LABELS, _LABEL_LETTERS = 100, 1000, 8, 14
# A budget of this many times the highest memory would flatten the chart.
_FAR_ABOVE = 4
_BRIGHT = PALETTE[1:]
_MUTED = ["#6f97c9", "#a3bbd9", "#8f93b8", "#86a8b0", "#b5b2a8"]
# Heights in pixels.
_WHOLE, _UPPER, _LOWER, _GAP, _LANE, _MARGINS, _LEGEND_ENTRY = 260, 220, 130, 24, 22, 70, 12
# Less does not earn a panel.
_LEAST_GROWTH = 64 << 10


def _line(name: str, times: list[float], values: list[int], scale: int) -> Trace:
    y, hover = [value / scale for value in values], list(map(format_bytes, values))
    trace = {"type": "scatter", "mode": "lines", "name": label(name, 40), "x": times, "y": y}
    return trace | {"text": hover, "hovertemplate": "%{text}"}


def _areas(bands: list[tuple[Band, str]], times: list[float], scale: int, axis: str) -> list[Trace]:
    return [
        _line(band.name, times, band.values, scale)
        | {"line": {"color": colour, "width": 0}, "fillcolor": rgba(f"{colour}b0")}
        | {"yaxis": axis, "stackgroup": axis, "legendgroup": band.name}
        for band, colour in bands
    ]


def timeline(line: Timeline, bands: Bands, peak_bytes: int | None, budget: int | None) -> Any:
    """Draw memory over time. If the rest would flatten what grows, that gets a panel of its own."""
    times, other = bands.times, bands.other
    unowned, cache = Band(UNOWNED, bands.unowned), Band("cache", bands.cache)
    rising = list(zip(bands.growing, cycle(_BRIGHT)))
    top = max(peak_bytes or 0, *(point.totals.pool_bytes for point in line.points))
    scale, unit = unit_for(top)
    stacked = [*zip(other, cycle(_MUTED)), *rising, (unowned, ORANGE), (cache, GREY)]
    traces = [*_areas(stacked, times, scale, "y"), _active(line, scale)]
    traces += [_step_peaks(line, scale)] if line.step_peaks else []
    traces += [_budget(line, budget, top, scale)] if budget else []
    peak = {} if peak_bytes is None else _peak(line, peak_bytes, scale)
    lanes = _lanes(line)
    # From the bottom up, each with its height.
    panels: list[tuple[str, int, Trace]] = [("yaxis", _WHOLE, {"ticksuffix": unit})]
    if bands.unowned_grows:
        rising.append((unowned, ORANGE))
    if bands.cache_grows:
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
            "title": _title(bands.unit),
            "anchor": "y2" if lanes else "y",
            "zeroline": False,
            "autorangeoptions": {"minallowed": 0},
        },
        **axes,
        **peak,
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


def _active(line: Timeline, scale: int) -> Trace:
    """Return the line of active memory.

    It keeps every high and low of a long run, which the fewer samples of the holders can miss.
    """
    times, active = zip(*((p.seconds, p.totals.active_bytes) for p in line.points), strict=True)
    return _line("active", [*times], [*active], scale) | {"line": {"color": GREY, "width": 1}}


def _step_peaks(line: Timeline, scale: int) -> Trace:
    steps = [max(same, key=lambda s: s.step_peak) for same in buckets(line.step_peaks, _STEPS)]
    times, peaks = [step.seconds for step in steps], [step.step_peak for step in steps]
    style = {"mode": "markers", "marker": {"color": ORANGE, "size": 5}}
    return _line("each step's peak", times, peaks, scale) | style


def _budget(line: Timeline, budget: int, top: int, scale: int) -> Trace:
    """Return a line across the chart at the budget. One far above the rest starts hidden."""
    ends = [line.points[0].seconds, line.points[-1].seconds]
    trace = _line(f"budget {format_bytes(budget)}", ends, [budget] * 2, scale)
    visible = True if budget <= _FAR_ABOVE * top else "legendonly"
    return trace | {"line": {"color": GREEN, "dash": "dash"}, "visible": visible}


def _peak(line: Timeline, peak: int, scale: int) -> Trace:
    """Return a line across the chart at the peak, labelled over the first sample after it."""
    when = next((p for p in line.points if p.totals.peak_bytes >= peak), line.points[-1]).seconds
    is_late = 2 * when > line.points[-1].seconds
    level = {"y0": peak / scale, "y1": peak / scale, "line": {"color": ORANGE, "dash": "dot"}}
    text = {"text": f"peak {format_bytes(peak)}", "font": {"color": ORANGE}, "arrowcolor": ORANGE}
    return {
        "shapes": [{"type": "line", "xref": "paper", "x0": 0, "x1": 1} | level],
        "annotations": [
            {"x": when, "y": peak / scale, "ax": -60 if is_late else 60, "ay": -12} | text
        ],
    }


def _lanes(line: Timeline) -> list[Trace]:
    lanes = [_scopes(name, spans) for name, spans in by_name(line.spans).items()]
    if marks := [bucket[0] for bucket in buckets(line.marks, _MARKS)]:
        lanes.append(
            {
                "type": "scatter",
                "mode": "markers+text",
                "text": _some_labels(marks),
                "textposition": "top center",
                "textfont": {"size": 10},
                "cliponaxis": False,
                "x": [mark.seconds for mark in marks],
                "y": ["marks "] * len(marks),
                "hovertext": [label(mark.mark or "mark") for mark in marks],
                "marker": {"symbol": "line-ns-open", "size": 11, "color": PALETTE[2]},
            }
        )
    return [lane | {"yaxis": "y2", "showlegend": False, "hoverinfo": "text"} for lane in lanes]


def _some_labels(marks: list[Mark]) -> list[str]:
    """Return each mark's label, or "" where it would overlap the label before."""
    room, texts = (marks[-1].seconds - marks[0].seconds) / _LABELS, []
    free_from = marks[0].seconds
    for mark in marks:
        fits = bool(mark.mark) and mark.seconds >= free_from
        texts.append(label(mark.mark, _LABEL_LETTERS) if fits else "")
        free_from = mark.seconds + room if fits else free_from
    return texts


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
            + f": {s.duration:.3g} s, {format_bytes(s.released_bytes)} released"
            for s in spans
        ],
        "width": 0.6,
        "marker": {"color": rgba(f"{GREEN}80"), "line": {"color": GREEN, "width": 1}},
    }


def ranks(lines: dict[int | None, Timeline], growing: list[int | None]) -> Any:
    """Draw each rank's active memory, in another colour for the ranks that are `growing`."""
    scale, unit = unit_for(
        max(p.totals.active_bytes for line in lines.values() for p in line.points)
    )
    traces = []
    for rank, line in lines.items():
        times = [point.seconds for point in line.points]
        active = [point.totals.active_bytes for point in line.points]
        colour = {"line": {"color": ORANGE if rank in growing else BLUE}}
        traces.append(_line(f"rank {rank}", times, active, scale) | colour)
    axes = {"xaxis": {"title": "seconds"}, "yaxis": {"ticksuffix": unit, "rangemode": "tozero"}}
    return figure(traces, 280, hovermode="x unified", **axes)
