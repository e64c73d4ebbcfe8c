"""The error for memory over a budget, and making room before it comes to that."""

from collections.abc import Collection
from contextlib import suppress

import mlx.core as mx

from pyarray._base.display import as_text
from pyarray._base.errors import PyArrayError
from pyarray._base.logger import emit
from pyarray._cpython import collector
from pyarray._holders import work
from pyarray._inspection import census
from pyarray._inspection.ledger import Figures
from pyarray._inspection.snapshot import Snapshot, take
from pyarray._inspection.sums import holder_lines
from pyarray._native import probe

_HOLDERS = 5


class MemoryBudgetError(PyArrayError, MemoryError):
    """MLX's memory is over the budget, or would be. `snapshot` says who held it."""

    __module__ = "pyarray"
    snapshot: Snapshot
    budget_bytes: int


def over_budget(problem: str, budget: int, advice: str, *, log: bool = True) -> MemoryBudgetError:
    """Log the largest holders, and make the error that names them."""
    snapshot = take(in_flight=not work.wait())
    holders, totals = snapshot.holders[:_HOLDERS], snapshot.totals
    if log:
        with suppress(Exception):
            for holder in holders:
                emit("error", "pyarray.holder", **holder)
            emit("error", "pyarray.budget", budget_bytes=budget, **totals)
    lines = [problem, as_text([*holder_lines(holders, None), Figures(totals)]), advice]
    error = MemoryBudgetError("\n".join(lines))
    error.snapshot, error.budget_bytes = snapshot, budget
    return error


def make_room(limit: int, evaluators: Collection[int] | None = None) -> int:
    """Give back what nothing uses until MLX is within `limit`, and return the memory in use.

    While one of the other `evaluators` is at work, that is only what arrays hold.
    """
    level = mx.get_active_memory()
    has_room = level <= limit
    if not has_room and (level := _level(evaluators)) > limit:
        collector.collect()
        level = _level(evaluators)
    # On the CPU, clearing the cache waits for the streams. With room, that is not worth it.
    may_wait = not has_room or not probe.in_flight()
    if may_wait and mx.get_active_memory() + mx.get_cache_memory() > limit:
        mx.clear_cache()
    return level


def _level(evaluators: Collection[int] | None) -> int:
    return mx.get_active_memory() if work.wait(evaluators) else census.totals().reachable_bytes
