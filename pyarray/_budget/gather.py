"""Every rank's memory, through MLX's own collectives."""

from dataclasses import dataclass

import mlx.core as mx

from pyarray._holders import work
from pyarray._inspection.census import Totals, census


@dataclass(slots=True)
class RankTotals(Totals):
    rank: int


def gather_memory(group: mx.distributed.Group | None = None) -> list[RankTotals]:
    """The log's totals for each rank, in order. Every rank of the group must call this."""
    with work.waited_for() as is_settled:  # The other ranks must not be left waiting.
        ours = mx.array([list(dict(census(in_flight=not is_settled).totals).values())], mx.int64)
        rows = mx.distributed.all_gather(ours, group=group or mx.distributed.init()).tolist()
    return [RankTotals(*row, rank=rank) for rank, row in enumerate(rows)]  # type: ignore[arg-type,misc]
