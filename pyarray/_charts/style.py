"""What all charts share. They have no background, and colours that suit any theme."""

import html
from collections.abc import Sequence
from typing import Any

from pyarray._base.extras import need
from pyarray._base.text import printable
from pyarray._base.wrapping import shortened

BLUE, ORANGE, GREEN, GREY, GRID = "#4c8fe0", "#e5683f", "#3aa981", "#808893", "#80889330"
PALETTE = ["#3f7cc9", "#2f9673", "#8668c9", "#b8822a", "#c25683", "#2f93a8", "#6f8a2e"]
UNOWNED = "owned by no array"


def label(text: str, most: int = 80) -> str:
    """Return the text shortened and escaped, since Plotly reads tags and TeX in a label."""
    return html.escape(shortened(printable(text), most), quote=False).replace("$", "&#36;")


def figure(traces: Sequence[dict[str, Any]], height: int, **layout: Any) -> Any:
    clear = "rgba(0,0,0,0)"
    axis = {
        "gridcolor": rgba(GRID),
        "zerolinecolor": GREY,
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
            "font": {"family": "system-ui, sans-serif", "color": GREY},
            "hoverlabel": {"bgcolor": "#262b31", "font": {"color": "#fff"}},
            "legend": {
                "orientation": "h",
                "x": 0,
                "y": 1,
                "yanchor": "bottom",
                "traceorder": "normal",
            },
            "modebar": {"bgcolor": clear, "color": GREY, "activecolor": BLUE},
            **layout,
        },
    )


def rgba(hexadecimal: str) -> str:
    red, green, blue, alpha = bytes.fromhex(hexadecimal[1:])
    return f"rgba({red},{green},{blue},{alpha / 255:.2f})"


def unit_for(most: int) -> tuple[int, str]:
    power = min(4, max(0, (most.bit_length() - 2) // 10))
    return 1024**power, f" {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
