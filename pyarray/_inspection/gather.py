"""Every rank's memory, through MLX's own collectives."""

from dataclasses import dataclass

import mlx.core as mx

from pyarray._base.keyed import Record
from pyarray._holders import in_flight

from .census import current_totals


@dataclass(slots=True)
class RankTotals(Record):
    arrays: int
    held_bytes: int
    unowned_bytes: int
    active_bytes: int
    cache_bytes: int
    peak_bytes: int
    in_flight_bytes: int
    rank: int


def gather_memory(group: mx.distributed.Group | None = None) -> list[RankTotals]:
    """The log's totals for each rank, in order. Every rank of the group must call this."""
    with in_flight.waited_for() as is_settled:  # The other ranks must not be left waiting.
        figures = current_totals().with_work_in_flight(not is_settled)._logged()
        ours = mx.array([list(figures.values())], mx.int64)
        rows = mx.distributed.all_gather(ours, group=group or mx.distributed.init()).tolist()
    return [RankTotals(*row, rank=rank) for rank, row in enumerate(rows)]  # type: ignore[arg-type,misc]
