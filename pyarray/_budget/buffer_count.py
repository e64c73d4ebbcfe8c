"""A warning before Metal runs out of buffers, which can happen while bytes look flat."""

import time

from pyarray._arrays import graph
from pyarray._base.logger import get_logger
from pyarray._config import device
from pyarray._cpython import process
from pyarray._cpython.locking import lock
from pyarray._inspection.buffers import buffer_size
from pyarray._inspection.census import everything

_NEAR = 0.7
_HOST_BYTES = 250  # The least that MLX's record of an array takes.
_SECONDS = 0.1


class BufferWatch:
    """MLX does not tell its count. Counting is slow, so it waits until the host has grown."""

    def __init__(self) -> None:
        self._cap = device.buffer_cap()
        self._count_at: float = _NEAR * self._cap * _HOST_BYTES
        self._next = 0.0
        self.due = False

    def poll(self) -> bool:
        if not self.due and (now := time.monotonic()) > self._next:
            self._next, self.due = now + _SECONDS, process.host_bytes() > self._count_at
        return self.due

    def count(self) -> None:
        host = process.host_bytes()  # Before the graph's text, which is large, adds to it.
        with lock:
            arrays = everything()
            pending = [array for array in arrays if buffer_size(array) is None]
            sizes = graph.Reader().sizes([pending]) if pending else None
            held, inputs = len(arrays) - len(pending), sizes[0].inputs if sizes else 0
        to_go = _NEAR * self._cap - held - inputs
        self._count_at = host + max(to_go, self._cap / 20) * _HOST_BYTES
        self.due = False
        if to_go <= 0:
            self._count_at = float("inf")
            fix = "evaluate what is pending" if inputs > held else "keep fewer, larger arrays"
            get_logger().warning(
                "pyarray.buffers",
                buffers=held + inputs,
                in_pending_graphs=inputs,
                metal_cap=self._cap,
                fix=f"{fix}; `pyarray run` names the holder",
            )
