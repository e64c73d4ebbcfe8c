"""A warning before Metal runs out of buffers, which can happen while bytes look flat."""

from pyarray._arrays import graph
from pyarray._arrays.graph import buffer_size
from pyarray._arrays.live import everything
from pyarray._base.logger import emit
from pyarray._config import device
from pyarray._cpython import process
from pyarray._cpython.locking import is_held_here, lock
from pyarray._probe import probe

_NEAR = 0.7
_HOST_BYTES = 250  # The least that MLX's record of an array takes.
_TICKS = 8192


class BufferWatch:
    """Counts the live buffers, and warns when they near Metal's limit.

    MLX does not tell its own count, and counting is slow. So this counts only once the process's
    other memory has grown enough.
    """

    def __init__(self) -> None:
        self._cap = device.buffer_cap()
        self._count_at: float = _NEAR * self._cap * _HOST_BYTES
        self._next = 0

    def on_moment(self, evaluated: bool) -> int:
        """Count the buffers if that is due. Return the tick for the probe's next call."""
        if (ticks := probe.counters().ticks) >= self._next:
            self._next = ticks + _TICKS
            if not is_held_here() and process.host_bytes_or_more() > self._count_at:
                self._count()
        return self._next

    def _count(self) -> None:
        host = process.host_bytes_or_more()  # Before the graph's large copy adds to it.
        with lock:
            arrays = everything()
            pending = [array for array in arrays if buffer_size(array) is None]
            size = graph.sizes([pending])[0] if pending else None
            held, inputs = len(arrays) - len(pending), size["inputs"] if size else 0
        to_go = _NEAR * self._cap - held - inputs
        self._count_at = host + max(to_go, self._cap / 20) * _HOST_BYTES
        if to_go <= 0:
            self._count_at = float("inf")
            fix = "evaluate what is pending" if inputs > held else "keep fewer, larger arrays"
            emit(
                "warning",
                "pyarray.buffers",
                buffers=held + inputs,
                in_pending_graphs=inputs,
                metal_cap=self._cap,
                fix=f"{fix}; `pyarray run` names the holder",
            )
