"""The budget that `--offload` would meet on a run, and whether that is worth what it would read.

It is worth it for weights that are needed only in part, in turn or once, and for steps that compute
for longer than they would read. The weights of any other step count as staying in memory.
"""

import math
import statistics
from collections import deque
from typing import NamedTuple

import mlx.core as mx

from pyarray._inspection import loads
from pyarray._model.interface import Model, Needs

from .evaluation import CallKind, Evaluation
from .lowest import HighestGraphs, with_spare

# A Mac does about this many multiply-adds in the time that it reads a byte from its disk.
_ARITHMETIC_FOR_A_BYTE = 500
# A run may read its weights this many times with no work to hide that behind.
_FREE_READS = 4
# The rows that one evaluation reads get room to be there together, up to this share of all weights.
_ROWS_SHARE = 1 / 8
# A step that repeats the one before is not studied until it has grown by this share of all weights.
_SLACK = 1 / 64
_REMEMBERED_READS = 1024


class Offload(NamedTuple):
    bytes: int
    usual_read: int
    """The bytes that the median evaluation would read."""
    most_read: int


class Before(NamedTuple):
    held: int
    """The active memory that was no weights."""
    needs: Needs | None


class _Studied(NamedTuple):
    key: tuple[int, int]
    bytes: int
    """A figure that grows at least as fast as the memory that the evaluation needs."""
    repeat: Before


def room_for_weights(needs: Needs, weights_bytes: int) -> int:
    """Return the memory in which an evaluation keeps all its weights but its tables."""
    rows = min(needs["rows"], int(_ROWS_SHARE * weights_bytes))
    return needs["dense"] + max(2 * needs["tables_together"], rows)


class Forecast:
    def __init__(self, model: Model) -> None:
        self._model, self._loads_before = model, loads.count
        # A short step must fit with no plan: its weights would go before any work is repeated.
        self._short, self._long = HighestGraphs(model), HighestGraphs(model)
        self._floor = self._weights_bytes = self._most_read = 0
        self.is_peak_a_conversion, self._peak = False, 0
        """Whether the run was highest while it computed weights from other weights."""
        self._unhidden = 0.0
        """The bytes that would be read, less those that work could hide."""
        self._reads = deque[int](maxlen=_REMEMBERED_READS)
        self._latest: _Studied | None = None

    def before(self, evaluation: Evaluation) -> Before | None:
        """Call this before a budget acts on the evaluation. It returns None until a load."""
        if loads.count == self._loads_before:
            return None
        if evaluation.kind in (CallKind.BUFFER, CallKind.VIEW):  # Those stay in memory.
            self._model.forget_loaded(evaluation.arrays)
        if not (outline := evaluation.outline):
            return Before(0, None)
        key, latest = (outline["form"], self._model.key_of_weights(outline)), self._latest
        size = evaluation.level + (outline["bound"] or outline["pending_bytes"])
        if latest and latest.key == key and abs(size - latest.bytes) <= self._slack:
            return latest.repeat
        resident = self._model.resident_weights()
        held, needs = evaluation.level - resident, evaluation.needs
        self._weights_bytes = max(self._weights_bytes, resident, needs["weights"])
        if needs["together"]:
            repeat = Before(held, needs | {"work": None, "fresh": 0})
            self._latest = None if needs["converting"] else _Studied(key, size, repeat)
        return Before(held, needs)

    @property
    def _slack(self) -> int:
        return int(_SLACK * self._weights_bytes)

    def add(self, evaluation: Evaluation, before: Before | None, peak: int) -> None:
        """Count an evaluation that has ended. `peak` is the run's highest so far."""
        if peak > self._peak:
            self.is_peak_a_conversion = bool(before and before.needs and before.needs["converting"])
            self._peak = peak
        if not before:
            self._floor = peak
            return
        held, needs = before
        if not needs:
            if evaluation.is_copy:
                held = mx.get_active_memory() - self._model.resident_weights()
                self._floor = max(self._floor, held)
            return
        self._floor = max(self._floor, held + needs["converting"])
        hidden = needs["arithmetic"] / _ARITHMETIC_FOR_A_BYTE
        read = needs["tables"] + needs["rows"]
        is_offloading = evaluation.limit and evaluation.limit.offload
        if is_offloading or hidden > needs["dense"] + needs["tables"]:
            graphs, room = self._long, 2 * needs["together"]
            read += needs["dense_reads"]
        else:
            graphs, room = self._short, room_for_weights(needs, self._weights_bytes)
            read += needs["fresh"]
            # A new loop reads its weights at each of its first two steps.
            self._unhidden += max(0, 2 * needs["fresh"] + needs["tables"] - hidden)
        if work := needs["work"]:
            graphs.add_outline(work, held + room + self._slack)
        if needs["together"]:
            self._reads.append(read)
            self._most_read = max(self._most_read, read)

    def lowest(self, *, below: float) -> Offload | None:
        """Return the lowest budget that is worth it, if that is under `below`."""
        if not self._weights_bytes or self._unhidden > _FREE_READS * self._weights_bytes:
            return None
        budget = with_spare(max(self._floor, self._short.unplanned()))
        if budget < below and self._long.unplanned() > budget:
            planned = self._long.lowest(below=math.inf, chunk=False)
            budget = max(budget, planned.bytes if planned else 0)
        usual = statistics.median_low(self._reads or [0])
        return Offload(budget, usual, self._most_read) if budget < below else None
