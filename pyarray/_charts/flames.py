"""Flame graphs: memory by the stack that made it, with the outermost call on top."""

import os
from collections import Counter
from typing import Any, NamedTuple

from pyarray._base.text import format_bytes
from pyarray._records.calls import Call, Shares, chain
from pyarray._records.peak import Peak, PeakShares
from pyarray._records.sample import Sample

from .style import GREY, PALETTE, UNOWNED, figure, label

_ROW_PIXELS, _MOST_ROWS = 24, 24
# About what fits across the page, and the fewest that still say something.
_LETTERS, _LEAST_LETTERS = 110, 8
# A narrower tile would be under a pixel wide.
_LEAST_SHARE = 0.001
_USERS, _LIBRARY = "#c4552f", PALETTE[0]


class _Tile(NamedTuple):
    name: str
    hover: str = ""
    place: str = ""
    colour: str = GREY


Branch = tuple[_Tile, ...]


def at_end(calls: dict[int, Call], sample: Sample) -> Any:
    """Draw a sample's memory by stack, or return None for a recording with no stacks."""
    if not calls:
        return None
    sizes = _branches(calls, [share for row in sample.rows for share in row.all_shares], ())
    sizes[_Tile(UNOWNED),] += sample.unexplained_bytes
    return _flames("active", sizes)


def at_peak(calls: dict[int, Call], peak: Peak | None, shares: PeakShares | None) -> Any:
    if not (calls and peak and shares):
        return None
    sizes = _branches(calls, shares.held, (_Tile("held"),))
    sizes += _branches(calls, shares.temporaries, (_Tile("modelled temporaries"),))
    sizes[_Tile("not explained"),] += peak.bytes - sizes.total()
    return _flames("peak", sizes)


def _branches(calls: dict[int, Call], shares: Shares, above: Branch) -> Counter[Branch]:
    sizes = Counter[Branch]()
    for number, amount in shares:
        if not (tiles := list(map(_tile, chain(calls, number)))):
            tiles = [_Tile("no stack", "Such as arrays from before the recording began")]
        sizes[*above, *tiles] += amount
    return sizes


def _tile(call: Call) -> _Tile:
    name, place = call.function.rpartition("<locals>.")[2], os.path.basename(call.site)
    hover = f"{label(call.site)}<br>{label(call.source)}"
    return _Tile(name, hover, place, _LIBRARY if call.in_library else _USERS)


def _flames(title: str, sizes: Counter[Branch]) -> Any:
    whole = Counter[Branch]()
    for branch, amount in (+sizes).items():
        for end in range(len(branch) + 1):
            whole[_Tile(title), *branch[:end]] += amount
    if not whole:
        return None
    total = max(whole.values())
    ids = {
        branch: str(i) for i, branch in enumerate(whole) if whole[branch] >= total * _LEAST_SHARE
    }
    shown = [(branch[-1], whole[branch]) for branch in ids]
    trace = {
        "type": "icicle",
        "ids": list(ids.values()),
        "parents": [ids.get(branch[:-1], "") for branch in ids],
        "labels": [_fitting(tile, amount, amount / total) for tile, amount in shown],
        "values": [whole[branch] for branch in ids],
        "hovertext": [
            f"{label(t.name)}: {format_bytes(amount)}<br>{t.hover}" for t, amount in shown
        ],
        "hoverinfo": "text",
        "branchvalues": "total",
        "maxdepth": _MOST_ROWS,
        "tiling": {"orientation": "v"},
        "leaf": {"opacity": 1},
        "marker": {
            "colors": [branch[-1].colour for branch in ids],
            "line": {"width": 1, "color": "rgba(255,255,255,.55)"},
        },
        "textfont": {"color": "#fff", "size": 12},
        "textposition": "middle left",
        "pathbar": {"visible": False},
    }
    height = _ROW_PIXELS * min(_MOST_ROWS, max(map(len, ids)))
    margin = {"l": 0, "r": 0, "t": 0, "b": 0}
    return figure([trace], height, margin=margin)


def _fitting(tile: _Tile, amount: int, share: float) -> str:
    """Return as much of a label as its tile has room for. Plotly would shrink a longer one."""
    room = int(share * _LETTERS)
    choices = f"{tile.name} {tile.place}".strip(), tile.name
    for text in (f"{choice}: {format_bytes(amount)}" for choice in choices):
        if len(text) <= room:
            return label(text, room)
    return label(tile.name, room) if room >= _LEAST_LETTERS else " "
