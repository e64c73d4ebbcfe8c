"""The budget that `--offload` would meet on a run, and whether that is worth what it would read.

It is worth it for weights that are needed only in part, in turn or once, and for steps that compute
for longer than they would read. The weights of any other step count as staying in memory.
"""

import math
import statistics
from collections import deque
from typing import NamedTuple

from pyarray._model.interface import Model, Needs

from .evaluation import CallKind, Evaluation
from .lowest import HighestGraphs, with_spare

# A Mac does about this many multiply-adds in the time that it reads a byte from its disk.
_ARITHMETIC_FOR_A_BYTE = 500
# Reading the weights this many times, with no work beside it, costs no more than loading does twice.
_FREE_READS = 4
# The rows of one evaluation get room to be there together, up to this share of all weights.
_ROWS_SHARE = 1 / 8
_REMEMBERED_READS = 1024


class Offload(NamedTuple):
    bytes: int
    usual_read: int
    """The bytes that the median evaluation would read."""
    most_read: int


def window(needs: Needs, weights_bytes: int) -> int:
    """Return the room that an evaluation needs for what it reads of tables."""
    return int(max(2 * needs["tables_together"], min(needs["rows"], _ROWS_SHARE * weights_bytes)))


class Forecast:
    def __init__(self, model: Model) -> None:
        self._model = model
        # A short step must need no plan, since a plan would first drop the step's weights.
        self._short, self._long = HighestGraphs(model), HighestGraphs(model)
        self._floor = self._weights_bytes = self._most_read = 0
        self._unhidden = 0.0
        """The bytes that would be read, less those that work could hide."""
        self._reads = deque[int](maxlen=_REMEMBERED_READS)

    def before(self, evaluation: Evaluation) -> Needs:
        if evaluation.kind in (CallKind.BUFFER, CallKind.VIEW):
            self._model.forget_loaded(evaluation.arrays)
        return self._model.forecast(evaluation.outline, evaluation.arrays)

    def add(self, needs: Needs, level: int, after: int, *, is_offloaded: bool) -> None:
        """Count an evaluation that has ended. Memory was at `level` before it, and is now `after`."""
        resident = self._model.forecast(None, [])["resident"]
        held = max(0, level - needs["resident"])
        self._weights_bytes = max(self._weights_bytes, resident)
        if not (work := needs["work"]):
            self._floor = max(self._floor, after - resident, held + needs["converting"])
            return
        self._floor = max(self._floor, held + needs["converting"])
        hidden = needs["arithmetic"] / _ARITHMETIC_FOR_A_BYTE
        read = needs["tables"] + needs["rows"]
        if is_offloaded or hidden >= needs["dense"] + needs["tables"]:
            self._long.add(work, held + 2 * needs["together"])
            read += needs["dense_reads"]
        else:
            self._short.add(work, held + needs["dense"] + window(needs, self._weights_bytes))
            read += needs["fresh"]
            # A new loop reads its weights at each of its first two steps.
            self._unhidden += max(0, 2 * needs["fresh"] + needs["tables"] - hidden)
        if needs["together"]:
            self._reads.append(read)
            self._most_read = max(self._most_read, read)

    def lowest(self, below: float) -> Offload | None:
        """Return the lowest budget that is worth it, if that is under `below`."""
        is_worth_it = self._weights_bytes and self._unhidden <= _FREE_READS * self._weights_bytes
        if not is_worth_it and below < math.inf:
            return None
        budget = with_spare(max(self._floor, self._short.unplanned()))
        if budget >= below:
            return None
        if self._long.unplanned() > budget:
            if not (planned := self._long.lowest(below=below, chunk=False, even_unplanned=True)):
                return None
            budget = max(budget, planned.bytes)
        return Offload(budget, statistics.median_low(self._reads or [0]), self._most_read)
