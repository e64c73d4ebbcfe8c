"""Memory by holder: a treemap of one moment, and bars of the change between two."""

from collections import Counter, defaultdict
from typing import Any

from pyarray._base.paths import Path, Via, root, spelled, texts
from pyarray._base.text import counted, format_bytes
from pyarray._records.sample import Memory, Row, Sample
from pyarray._records.sums import Holder

from .style import GREEN, GREY, GRID, ORANGE, PALETTE, UNOWNED, figure, label, rgba, unit_for

_BARS = 20
# In pixels.
_HEIGHT_BELOW, _GAP = 260, 70


def tiles(sample: Sample) -> dict[str, Any]:
    """Return a treemap's data, with a tile for each path at which the holders branch."""
    sizes, arrays = Counter[Path](), Counter[Path]()
    branches = defaultdict(set)
    unowned = Row(root(UNOWNED), (Via.PLAIN,), (0,), buffer_bytes=sample.unexplained_bytes)
    largest = sorted([*sample.rows, unowned], key=lambda row: -row.kept_bytes)
    for row in (row for row in largest if row.kept_bytes > 0):
        for end in range(len(row.path) + 1):
            sizes[row.path[:end]] += row.kept_bytes
            arrays[row.path[:end]] += row.arrays
            branches[row.path[:end]].add(row.path[end : end + 1])
    kept = [(), *(p for p in sizes if p and (len(branches[p]) > 1 or () in branches[p]))]
    ids = {path: str(i) for i, path in enumerate(kept)}
    roots = dict.fromkeys(path[0] for path in kept[1:])
    colours = {first: PALETTE[i % len(PALETTE)] for i, first in enumerate(roots)}
    colours[unowned.path[0]] = ORANGE
    above = [next(p[:n] for n in reversed(range(len(p))) if p[:n] in ids) for p in kept[1:]]
    labels = []
    for path, parent in zip(kept[1:], above, strict=True):
        name = label("".join(texts(path)[len(parent) :]).lstrip(" ."))
        # A tile with others inside shows only its label.
        labels.append(f"{name}: {format_bytes(sizes[path])}" if len(branches[path]) > 1 else name)
    return {
        "type": "treemap",
        "ids": list(ids.values()),
        "parents": ["", *map(ids.__getitem__, above)],
        "labels": [f"active: {format_bytes(sample.totals.active_bytes)}", *labels],
        "values": [sizes[path] for path in kept],
        "text": [format_bytes(sizes[path]) for path in kept],
        "hovertext": [
            f"{label(spelled(path) or 'active')}<br>"
            f"{format_bytes(sizes[path])} in {counted(arrays[path], 'array')}"
            for path in kept
        ],
        "hoverinfo": "text",
        "branchvalues": "total",
        "marker": {
            "colors": [rgba(GRID), *(colours[path[0]] for path in kept[1:])],
            "line": {"width": 1, "color": "rgba(255,255,255,.55)"},
        },
        "textfont": {"color": [GREY] + ["#fff"] * len(above), "size": 13},
        "pathbar": {"visible": False},
    }


def treemap(sample: Sample) -> Any:
    return figure([tiles(sample)], 340, margin={"l": 0, "r": 0, "t": 0, "b": 0})


def with_treemap_below(drawn: Any, sample: Sample) -> Any:
    """Make room under a figure, and draw the sample's treemap there."""
    height = drawn.layout.height + _HEIGHT_BELOW + _GAP
    below = (_HEIGHT_BELOW + _GAP) / height
    for axis in drawn.select_yaxes():
        axis.domain = [min(1, below + edge * (1 - below)) for edge in axis.domain]
    place = {"domain": {"y": [0, _HEIGHT_BELOW / height]}}
    return drawn.add_trace(tiles(sample) | place).update_layout(height=height)


def growth(holders: list[Holder], totals: Memory) -> Any:
    """Draw a bar for each holder that changed. The sizes passed in are already differences."""
    changes = [(row.holder, row.bytes) for row in holders]
    changes += [(UNOWNED, totals.ownerless_bytes)]
    changes.sort(key=lambda row: -abs(row[1]))
    rows = [row for row in changes[:_BARS] if abs(row[1]) > abs(changes[0][1]) / 1000]
    scale, unit = unit_for(abs(changes[0][1]))
    places = list(range(len(rows)))
    bars = {
        "type": "bar",
        "orientation": "h",
        "y": places,
        "x": [amount / scale for _, amount in rows],
        "text": [format_bytes(amount, signed=True) for _, amount in rows],
        "hoverinfo": "text",
        "insidetextfont": {"color": "#fff"},
        "marker": {"color": [ORANGE if amount > 0 else GREEN for _, amount in rows]},
    }
    names = {"tickvals": places, "ticktext": [label(name, 36) for name, _ in rows]}
    return figure(
        [bars],
        90 + 28 * len(rows),
        xaxis={"ticksuffix": unit},
        yaxis=names | {"autorange": "reversed", "showgrid": False, "zeroline": False},
    )
