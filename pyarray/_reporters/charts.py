"""Charts, as Plotly figures with no background and with colours that suit any theme."""

import html
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from pyarray._base.extras import need
from pyarray._base.text import printable
from pyarray._base.views import as_figure
from pyarray._base.wrapping import shortened
from pyarray._diagnosis.cluster import Cluster
from pyarray._diagnosis.report import LeakReport
from pyarray._diagnosis.timeline import Point, Span, Spans, Timeline, buckets, by_name
from pyarray._inspection.sample import Group, Memory
from pyarray._inspection.snapshot import Diff, Snapshot
from pyarray._inspection.wording import counted, size

_BLUE, _ORANGE, _GREEN, _GREY, _GRID = "#4c8fe0", "#e5683f", "#3aa981", "#808893", "#80889330"
_TILES = ["#3f7cc9", "#2f9673", "#8668c9", "#b8822a", "#c25683", "#2f93a8", "#6f8a2e"]
_BARS, _MARKS = 20, 100


def _text(text: str, most: int = 80) -> str:
    """Plotly reads some tags in a label, and TeX between dollar signs."""
    return html.escape(shortened(printable(text), most), quote=False).replace("$", "&#36;")


def _figure(traces: Sequence[dict[str, Any]], height: int, **layout: Any) -> Any:
    clear = "rgba(0,0,0,0)"
    axis = {
        "gridcolor": _colour(_GRID),
        "zerolinecolor": _GREY,
        "automargin": True,
        "ticklabelstandoff": 6,
    }
    return need("plotly.graph_objects", "plot").Figure(
        list(traces),
        {
            "template": {"layout": {"xaxis": axis, "yaxis": axis}},
            "height": height,
            "margin": {"l": 0, "r": 8, "t": 28, "b": 8},
            "paper_bgcolor": clear,
            "plot_bgcolor": clear,
            "font": {"family": "system-ui, sans-serif", "color": _GREY},
            "hoverlabel": {"bgcolor": "#262b31", "font": {"color": "#fff"}},
            "legend": {
                "orientation": "h",
                "x": 0,
                "y": 1,
                "yanchor": "bottom",
                "traceorder": "normal",
            },
            "modebar": {"bgcolor": clear, "color": _GREY, "activecolor": _BLUE},
            **layout,
        },
    )


def _colour(hexadecimal: str) -> str:
    red, green, blue, alpha = bytes.fromhex(hexadecimal[1:])
    return f"rgba({red},{green},{blue},{alpha / 255:.2f})"


def _scale(most: int) -> tuple[int, str]:
    power = min(4, max(0, (most.bit_length() - 2) // 10))
    return 1024**power, f" {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def _line(name: str, points: list[Point], values: list[int], scale: int) -> dict[str, Any]:
    x, y = [point.seconds for point in points], [value / scale for value in values]
    hover = {"text": list(map(size, values)), "hovertemplate": "%{text}"}
    return {"type": "scatter", "mode": "lines", "name": name, "x": x, "y": y} | hover


def timeline(line: Timeline) -> Any:
    totals = [point.totals for point in line.points]
    top = max(memory.active_bytes + memory.cache_bytes for memory in totals)
    scale, unit = _scale(top)

    def area(name: str, colour: str, values: list[int]) -> dict[str, Any]:
        style = {"line": {"color": colour, "width": 1}, "fillcolor": _colour(f"{colour}a0")}
        return _line(name, line.points, values, scale) | style | {"stackgroup": "memory"}

    peaks = [memory.peak_bytes for memory in totals]
    traces = [
        area("held by arrays", _BLUE, [m.reachable_bytes + m.garbage_bytes for m in totals]),
        area("owned by no array", _ORANGE, [m.unowned_bytes for m in totals]),
        area("cache", _GREY, [m.cache_bytes for m in totals]),
        # A peak from long before would flatten the rest.
        _line("peak", line.points, peaks, scale)
        | {"line": {"color": _GREY, "width": 1, "dash": "dot"}}
        | {"visible": max(peaks) <= 2 * top or "legendonly"},
    ]
    lanes = [_scopes(name, spans) for name, spans in by_name(line.spans).items()]
    if marks := [bucket[0] for bucket in buckets(line.marks, _MARKS)]:
        lanes.append(
            {
                "type": "scatter",
                "mode": "markers",
                "x": [mark.seconds for mark in marks],
                "y": ["marks "] * len(marks),
                "hovertext": [_text(mark.mark or "mark") for mark in marks],
                "marker": {"symbol": "line-ns-open", "size": 11, "color": _TILES[2]},
            }
        )
    traces += [lane | {"yaxis": "y2", "showlegend": False, "hoverinfo": "text"} for lane in lanes]
    height, below = 320 + 22 * len(lanes), 22 * len(lanes) / (250 + 22 * len(lanes))
    return _figure(
        traces,
        height,
        hovermode="x unified",
        barmode="overlay",
        xaxis={
            "title": {"text": line.unit, "standoff": 6},
            "anchor": "y2" if lanes else "y",
            "zeroline": False,
            "autorangeoptions": {"minallowed": 0},
        },
        yaxis={"ticksuffix": unit, "rangemode": "tozero", "domain": [below * 1.1, 1]},
        yaxis2={"domain": [0, below], "type": "category", "showgrid": False, "fixedrange": True},
    )


def ranks(cluster: Cluster) -> Any:
    points = [report._timeline.points for report in cluster.ranks]
    scale, unit = _scale(max(point.totals.active_bytes for line in points for point in line))
    traces = [
        _line(f"rank {report.rank}", line, [point.totals.active_bytes for point in line], scale)
        | {"line": {"color": _ORANGE if report.findings else _BLUE}}
        for report, line in zip(cluster.ranks, points, strict=True)
    ]
    axes = {"xaxis": {"title": "seconds"}, "yaxis": {"ticksuffix": unit, "rangemode": "tozero"}}
    return _figure(traces, 280, hovermode="x unified", **axes)


def _scopes(name: str, spans: list[Span]) -> dict[str, Any]:
    return {
        "type": "bar",
        "orientation": "h",
        "base": [span.seconds for span in spans],
        "x": [span.duration for span in spans],
        "y": [_text(name, 24)] * len(spans),
        "hovertext": [
            _text(s.scope)
            + (f" ({s.times:,} times)" if isinstance(s, Spans) else "")
            + f": {s.duration:.3g} s, {size(s.released_bytes)} released"
            for s in spans
        ],
        "width": 0.6,
        "marker": {"color": _colour(f"{_GREEN}80"), "line": {"color": _GREEN, "width": 1}},
    }


def _tiles(groups: Sequence[Group], memory: Memory) -> dict[str, Any]:
    """A tile for each path at which holders branch."""
    sizes, arrays = Counter[tuple[str, ...]](), Counter[tuple[str, ...]]()
    branches = defaultdict(set)
    unowned = Group(("owned by no array",), ("",), (0,), buffer_bytes=memory.unowned_bytes)
    largest = sorted([*groups, unowned], key=lambda group: -group.buffer_bytes)
    for group in (group for group in largest if group.buffer_bytes > 0):
        for end in range(len(group.path) + 1):
            sizes[group.path[:end]] += group.buffer_bytes
            arrays[group.path[:end]] += group.arrays
            branches[group.path[:end]].add(group.path[end : end + 1])
    kept = [(), *(p for p in sizes if p and (len(branches[p]) > 1 or () in branches[p]))]
    ids = {path: str(i) for i, path in enumerate(kept)}
    roots = dict.fromkeys(path[0] for path in kept[1:])
    colours = {root: _TILES[i % len(_TILES)] for i, root in enumerate(roots)}
    colours[unowned.path[0]] = _ORANGE
    above = [next(p[:n] for n in reversed(range(len(p))) if p[:n] in ids) for p in kept[1:]]
    labels = []
    for path, parent in zip(kept[1:], above, strict=True):
        label = _text("".join(path[len(parent) :]).lstrip(" ."))
        # A tile with others inside shows only its label.
        labels.append(f"{label}: {size(sizes[path])}" if len(branches[path]) > 1 else label)
    return {
        "type": "treemap",
        "ids": list(ids.values()),
        "parents": ["", *map(ids.__getitem__, above)],
        "labels": [f"active: {size(memory.active_bytes)}", *labels],
        "values": [sizes[path] for path in kept],
        "text": [size(sizes[path]) for path in kept],
        "hovertext": [
            f"{_text(''.join(path) or 'active')}<br>"
            f"{size(sizes[path])} in {counted(arrays[path], 'array')}"
            for path in kept
        ],
        "hoverinfo": "text",
        "branchvalues": "total",
        "marker": {
            "colors": [_colour(_GRID), *(colours[path[0]] for path in kept[1:])],
            "line": {"width": 1, "color": "rgba(255,255,255,.55)"},
        },
        "textfont": {"color": [_GREY] + ["#fff"] * len(above), "size": 13},
        "pathbar": {"visible": False},
    }


def treemap(groups: Sequence[Group], memory: Memory) -> Any:
    return _figure([_tiles(groups, memory)], 340, margin={"l": 0, "r": 0, "t": 0, "b": 0})


@as_figure.register
def growth(diff: Diff) -> Any:
    changes = [(row.holder, row.bytes) for row in diff.holders]
    changes += [("owned by no array", diff.totals.unowned_bytes)]
    changes.sort(key=lambda row: -abs(row[1]))
    rows = [row for row in changes[:_BARS] if abs(row[1]) > abs(changes[0][1]) / 1000]
    scale, unit = _scale(abs(changes[0][1]))
    places = list(range(len(rows)))
    bars = {
        "type": "bar",
        "orientation": "h",
        "y": places,
        "x": [amount / scale for _, amount in rows],
        "text": [size(amount, signed=True) for _, amount in rows],
        "hoverinfo": "text",
        "insidetextfont": {"color": "#fff"},
        "marker": {"color": [_ORANGE if amount > 0 else _GREEN for _, amount in rows]},
    }
    names = {"tickvals": places, "ticktext": [_text(name, 48) for name, _ in rows]}
    return _figure(
        [bars],
        90 + 28 * len(rows),
        xaxis={"ticksuffix": unit},
        yaxis=names | {"autorange": "reversed", "showgrid": False, "zeroline": False},
    )


@as_figure.register
def _snapshot(snapshot: Snapshot) -> Any:
    return treemap(snapshot.groups, snapshot.totals)


@as_figure.register
def _report(report: LeakReport) -> Any:
    """The timeline, over the treemap of its end."""
    tiles = _tiles(report._groups, report.totals)
    if not report._timeline.points:
        return treemap(report._groups, report.totals)
    figure = timeline(report._timeline)
    for axis in (figure.layout.yaxis, figure.layout.yaxis2):
        axis.domain = [0.5 + edge / 2 for edge in axis.domain]
    figure.add_trace(tiles | {"domain": {"y": [0, 0.41]}})
    return figure.update_layout(height=figure.layout.height + 260)
