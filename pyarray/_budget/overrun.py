"""The error and the warnings for memory that is over a budget."""

from contextlib import suppress
from functools import partial

from pyarray._base.display import Note, as_text
from pyarray._base.errors import PyArrayError
from pyarray._base.logger import emit, emit_warning, is_configured
from pyarray._base.text import format_bytes
from pyarray._diagnosis.snapshot import Snapshot
from pyarray._holders import in_flight
from pyarray._inspection.snapshot import take
from pyarray._probe import probe
from pyarray._records import sums
from pyarray._records.sample import Figures

_HOLDERS = 5


class MemoryBudgetError(PyArrayError, MemoryError):
    """MLX's memory is over the budget, or would be. `snapshot` says who held it."""

    __module__ = "pyarray"
    snapshot: Snapshot
    budget_bytes: int


def over_budget(problem: str, budget: int, advice: str, *, log: bool = True) -> MemoryBudgetError:
    """Make the error that names the largest holders, and log them if structlog is configured."""
    snapshot = take(in_flight=not in_flight.wait())
    holders, totals = sums.holders_with_graphs(snapshot.groups)[:_HOLDERS], snapshot.totals
    if log and is_configured():  # Otherwise the terminal would show all of it twice.
        with suppress(Exception):
            for holder in holders:
                emit("error", "pyarray.holder", **holder)
            emit("error", "pyarray.budget", budget_bytes=budget, **totals)
    lines = [*sums.holder_lines(holders, None), Figures(totals)]
    if in_graphs := sum(row.graph_bytes or 0 for row in snapshot.groups):
        lines.append(
            Note(f"Their pending graphs keep {format_bytes(in_graphs)} that no array owns.")
        )
    error = MemoryBudgetError("\n".join([problem, as_text(lines), advice]))
    error.snapshot, error.budget_bytes = snapshot, budget
    return error


def warn(event: str, **facts: object) -> None:
    """Log a warning, with what the program's logging does kept out of any budget."""
    probe.quietly(partial(emit_warning, event, **facts))
