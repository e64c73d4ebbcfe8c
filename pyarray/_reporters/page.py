"""The report: one HTML file that needs no network."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from pyarray._base.display import Line
from pyarray._base.extras import need
from pyarray._base.markup import Html, asset
from pyarray._base.paths import spelled, without_keys
from pyarray._base.text import counted, format_bytes, printable
from pyarray._charts import flames
from pyarray._charts.by_holder import treemap
from pyarray._charts.over_time import ranks
from pyarray._diagnosis.cluster import Cluster
from pyarray._diagnosis.comparison import Comparison
from pyarray._diagnosis.report import LeakReport
from pyarray._diagnosis.snapshot import Snapshot
from pyarray._records.array import HeldArray
from pyarray._records.sample import Figures, unread_notes

from .table import kind, traits

_ROWS, _DETAILS = 1000, 8

Cell = str | tuple[int, str]
"""A table's cell: text, or a number to sort by together with its text."""
Content = Snapshot | Comparison | LeakReport | Cluster


def page(title: str, content: Content) -> str:
    plotly = Html(need("plotly.offline", "plot").get_plotlyjs())
    return _render("page.html", _context(content) | {"title": title, "plotly": plotly})


def _render(template: str, context: dict[str, Any]) -> str:
    return f"{_templates().get_template(template).render(context)}\n"


@functools.cache
def _templates() -> Any:
    jinja2 = need("jinja2", "plot")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(asset=asset, drawn=_drawn, counted=counted, most_rows=_ROWS)
    return environment


def _context(content: Content) -> dict[str, Any]:
    """Return the name of the template for this kind of content, and the values that it shows."""
    if isinstance(content, Cluster):
        return _context(content.worst) | {
            "template": "cluster.html",
            "summary": _html(content._lines()),
            "ranks": ranks({r.rank: r._recording.timeline for r in content.ranks}, content.growing),
            "rank": content.worst.rank,
        }
    if isinstance(content, Comparison):
        return {
            "template": "diff.html",
            "summary": _html([*content._peak_lines(), Figures(content.totals, signed=True)]),
            "growth": content.plot(),
            "rows": [
                [row.holder, _bytes(row.bytes, True), (row.arrays, f"{row.arrays:+,}")]
                for row in content.holders
            ],
        }
    if isinstance(content, Snapshot):
        return {
            "template": "snapshot.html",
            "figures": Figures(content.totals).html(),
            "notes": unread_notes(content.groups),
            "treemap": content.plot(),
            "rows": _arrays(content),
        }
    recording = content._recording
    return {
        "template": "run.html",
        "findings": _html(content._answer(_ROWS)),
        "details": _html(content._details(_DETAILS, in_full=True)),
        "period": content._shown_period,
        "timeline": content._timeline(),
        "treemap": treemap(recording.latest_work),
        "flames_at_end": flames.at_end(recording.calls, recording.latest_work),
        "flames_at_peak": flames.at_peak(recording.calls, content.peak, recording.peak_shares),
        "rows": _holders(content),
    }


def _html(lines: Iterable[Line]) -> Html:
    return Html("".join(line.html() for line in lines))


def _holders(report: LeakReport) -> list[list[Cell]]:
    return [
        [
            spelled(row.path),
            _bytes(row.kept_bytes),
            _count(row.arrays),
            _count(row.pending_nodes or 0),
            row.site or "",
        ]
        for row in sorted(report._recording.latest_work.rows, key=lambda row: -row.kept_bytes)
    ]


def _arrays(snapshot: Snapshot) -> list[list[Cell]]:
    """Return a table of the largest arrays. The rest are joined where paths differ only in keys."""
    rest: dict[tuple[str, str], list[HeldArray]] = defaultdict(list)
    single = len(snapshot.arrays) if len(snapshot.arrays) <= _ROWS else _ROWS // 2
    for array in snapshot.arrays[single:]:
        rest[spelled(without_keys(array._path)), array.dtype].append(array)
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
    return amount, format_bytes(amount, signed)


def _count(number: int) -> Cell:
    return number, f"{number:,}"


def _drawn(figure: Any) -> Html:
    tools = ["toImage", "zoom2d", "pan2d", "resetScale2d"] if figure.layout.hovermode else []
    config: dict[str, object] = {"displaylogo": False, "showTips": False}
    config |= {"modeBarButtons": [tools]} if tools else {"displayModeBar": False}
    return Html(figure.to_html(config, include_plotlyjs=False, full_html=False))
