"""Showing a report that is still changing: on a terminal's screen, or as a line per change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pyarray._base.display import as_text
from pyarray._base.extras import need
from pyarray._base.text import format_bytes, printable
from pyarray._diagnosis.report import LeakReport
from pyarray._diagnosis.snapshot import difference
from pyarray._records.sums import Holder
from pyarray._records.timeline import Point

_ROWS = 4
_CHART_ROWS, _LABEL_WIDTH = 4, 11
_EIGHTHS = " ▁▂▃▄▅▆▇█"


def _growing(report: LeakReport) -> list[Holder]:
    """Return the holders that grew in the later half of the program's work."""
    samples, last = report._recording.samples, report._recording.latest_work
    halfway = (samples[0].ticks + last.ticks) / 2
    earlier = min(samples, key=lambda sample: abs(sample.ticks - halfway))
    grown = [holder for holder in difference(last, earlier).holders if holder.bytes > 0]
    return sorted(grown, key=lambda holder: -holder.bytes)


def line(report: LeakReport) -> str:
    last = report._recording.samples[-1]
    parts = [f"{last.seconds:.1f} s", f"active {format_bytes(last.totals.active_bytes)}"]
    parts += [f"largest {h.holder} {format_bytes(h.bytes)}" for h in report.holders[:1]]
    parts += [f"fastest {h.holder} {format_bytes(h.bytes, True)}" for h in _growing(report)[:1]]
    parts += [f"idle {h.holder} {format_bytes(h.bytes)}" for h in report.idle[:1]]
    return printable(" | ".join([*parts, report._summary]))


def _chart(points: list[Point], width: int) -> list[str]:
    """Return a text chart of active memory. Each column shows the most in its stretch of time."""
    start, length = points[0].seconds, points[-1].seconds - points[0].seconds or 1
    most: dict[int, int] = {}
    for point in points:
        column = round((point.seconds - start) / length * (width - 1))
        most[column] = max(most.get(column, 0), point.totals.active_bytes)
    levels = [most[0]]
    for column in range(1, width):
        levels.append(most.get(column, levels[-1]))
    low, high = min(levels), max(levels)
    heights = [1 + (level - low) * (8 * _CHART_ROWS - 1) // (high - low or 1) for level in levels]
    labels = {0: format_bytes(low), _CHART_ROWS - 1: format_bytes(high)}
    return [
        f"{labels.get(row, ''):>{_LABEL_WIDTH}} "
        + "".join(_EIGHTHS[max(0, min(8, height - 8 * row))] for height in heights)
        for row in reversed(range(_CHART_ROWS))
    ]


def _lines(path: str, report: LeakReport, width: int) -> Iterator[tuple[str, str]]:
    """Yield each line of the screen, with its style."""
    last = report._recording.samples[-1]
    active, cache = format_bytes(last.totals.active_bytes), format_bytes(last.totals.cache_bytes)
    peak = f", peak {format_bytes(report.peak.bytes)}" if report.peak else ""
    yield f"{path} at {last.seconds:.0f} s: active {active}, cache {cache}{peak}", "bold"
    for row in _chart(report._recording.timeline.points, max(2, width - _LABEL_WIDTH - 1)):
        yield row, "cyan"
    for title, holders in (("Largest", report.holders), ("Growing fastest", _growing(report))):
        yield title, "bold"
        for holder in holders[:_ROWS]:
            yield (
                f"{format_bytes(holder.bytes, title != 'Largest'):>{_LABEL_WIDTH}} {holder.holder}",
                "",
            )
    yield "Verdict so far", "bold"
    for block in report._answer(_ROWS):
        head, *facts = as_text([block]).splitlines()
        yield head, "red" if facts else "green"
        yield from ((fact, "") for fact in facts)


@contextmanager
def screen(path: str) -> Iterator[Callable[[LeakReport], None]]:
    """Yields a function that draws a report over the last one."""
    rich = {name: need(f"rich.{name}", "live") for name in ("console", "live", "text")}

    def text(content: str, style: str) -> Any:
        return rich["text"].Text(printable(content), style, no_wrap=True, overflow="ellipsis")

    waiting = text(f"Waiting for {path}. Ctrl-C ends this.", "dim")
    with rich["live"].Live(waiting, auto_refresh=False, transient=True) as live:

        def draw(report: LeakReport) -> None:
            lines = [text(*each) for each in _lines(path, report, live.console.width)]
            live.update(rich["console"].Group(*lines), refresh=True)

        live.refresh()
        yield draw
