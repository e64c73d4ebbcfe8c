"""The report: one HTML file that needs no network."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from pyarray._base.extras import need
from pyarray._diagnosis.cluster import Cluster
from pyarray._diagnosis.report import LeakReport
from pyarray._inspection import wording
from pyarray._inspection.snapshot import Diff, HeldArray, Snapshot
from pyarray._inspection.wording import size

from . import charts, displays
from .markup import Html, asset, tag
from .table import kind, traits

_ROWS = 1000
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
)
_KEYS = re.compile(r"\[[^\]]*\]")

Cell = str | tuple[int, str]
"""Text, or a number to sort by with its text."""


def page(title: str, content: Snapshot | Diff | LeakReport | Cluster) -> str:
    plotly = Html(need("plotly.offline", "plot").get_plotlyjs())
    head = [
        Html('<meta charset="utf-8"><link rel="icon" href="data:,">'),
        Html('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        Html(f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'),
        Html('<meta name="generator" content="pyarray.page 1">'),
        tag("title", f"pyarray: {title}"),
        tag("style", asset("page.css")),
        tag("script", plotly),
    ]
    parts = [tag("h1", tag("span", "pyarray "), title), *_sections(content)]
    body = tag("body", displays.framed(parts), tag("script", asset("page.js")))
    return f"<!doctype html>{tag('html', tag('head', *head), body, lang='en')}\n"


def _sections(content: Snapshot | Diff | LeakReport | Cluster) -> list[Html]:
    if isinstance(content, Cluster):
        return [
            *displays.cluster(content),
            *_chart("Active memory by rank", charts.ranks(content)),
            tag("h1", f"Rank {content.worst.rank}"),
            *_sections(content.worst),
        ]
    if isinstance(content, Diff):
        changes = [
            [r.holder, _bytes(r.bytes, True), (r.arrays, f"{r.arrays:+,}")] for r in content.holders
        ]
        return [
            displays.figures(content.totals, signed=True),
            *_chart("What grew", charts.growth(content)),
            *_table("Holders", ["Holder", "Change", "Arrays"], changes),
        ]
    if isinstance(content, Snapshot):
        return [
            displays.figures(content.totals),
            *(tag("p.pa-note", note) for note in wording.notes(content.groups)),
            *_chart("Who holds it", charts.treemap(content.groups, content.totals)),
            *_table("Arrays", ["Holder", "Buffer", "Arrays", "Type", "Notes"], _arrays(content)),
        ]
    groups = [
        [
            "".join(g.path),
            _bytes(g.buffer_bytes),
            _count(g.arrays),
            _count(g.pending_nodes or 0),
            g.site or "",
        ]
        for g in sorted(content._groups, key=lambda group: -group.buffer_bytes)
    ]
    return [
        *displays.verdict(content),
        displays.figures(content.totals),
        *_chart("Memory over time", charts.timeline(content._timeline)),
        *_chart("Who holds it at the end", charts.treemap(content._groups, content.totals)),
        *_table(
            "Holders", ["Holder", "Buffers", "Arrays", "Pending operations", "Made at"], groups
        ),
    ]


def _arrays(snapshot: Snapshot) -> list[list[Cell]]:
    """The largest arrays, and the rest joined where their paths differ only in keys."""
    rest: dict[tuple[str, str], list[HeldArray]] = defaultdict(list)
    single = len(snapshot.arrays) if len(snapshot.arrays) <= _ROWS else _ROWS // 2
    for array in snapshot.arrays[single:]:
        rest[_KEYS.sub("[*]", array.holder), array.dtype].append(array)
    rows: list[list[Any]] = [
        [a.holder, _bytes(a.buffer_bytes), _count(1), kind(a), traits(a)]
        for a in snapshot.arrays[:single]
    ]
    for (holder, dtype), arrays in rest.items():
        # Which arrays share a buffer is not recorded, so each counts only what it uses.
        total = sum(min(a.nbytes, a.buffer_bytes) if a.shared else a.buffer_bytes for a in arrays)
        rows.append([holder, _bytes(total), _count(len(arrays)), dtype, "the smaller ones, joined"])
    return sorted(rows, key=lambda row: -row[1][0])


def _bytes(amount: int, signed: bool = False) -> Cell:
    return amount, size(amount, signed)


def _count(number: int) -> Cell:
    return number, f"{number:,}"


def _chart(title: str, figure: Any) -> list[Html]:
    tools = (
        [["toImage", "zoom2d", "pan2d", "resetScale2d"]]
        if figure.layout.hovermode
        else [["toImage"]]
    )
    config = {"displaylogo": False, "modeBarButtons": tools, "showTips": False}
    drawn = figure.to_html(config, include_plotlyjs=False, full_html=False)
    return [tag("h2", title), Html(drawn)]


def _table(title: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> list[Html]:
    def cells(row: Sequence[Cell]) -> Iterable[Html]:
        for i, cell in enumerate(row):
            if isinstance(cell, tuple):
                yield tag("td.number", cell[1], data_value=cell[0])
            else:
                yield tag("td" if i else "td.pa-name", cell)

    numeric = [bool(rows) and isinstance(rows[0][i], tuple) for i in range(len(columns))]
    headers = [
        tag("th.number" if is_number else "th", tag("button", column))
        for column, is_number in zip(columns, numeric, strict=True)
    ]
    body = tag("tbody", *(tag("tr", *cells(row)) for row in rows[:_ROWS]))
    shown = wording.counted(len(rows), "row")
    if len(rows) > _ROWS:
        shown = f"the largest {_ROWS:,} of {shown}"
    return [
        tag("h2", title),
        Html('<input type="search" placeholder="Filter" aria-label="Filter the table">'),
        tag("output.pa-note", shown),
        tag("div.scroll", tag("table", tag("thead", tag("tr", *headers)), body)),
    ]
