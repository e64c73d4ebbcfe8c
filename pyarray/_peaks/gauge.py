"""How high one evaluation went, with MLX's peak counter left as it is."""

import mlx.core as mx

from pyarray._native.model.interface import Model

from .moment import headroom


class Gauge:
    """Make one just before the evaluation, on its thread."""

    def __init__(self, model: Model | None, arrays: list[mx.array]) -> None:
        self.model = model
        self.graph = model.read(arrays) if model else None
        self.room = headroom() if self.graph else 0
        self.active = mx.get_active_memory()
        self._counter = mx.get_peak_memory()

    @property
    def is_measured(self) -> bool:
        """The counter says nothing of an evaluation that stayed below an earlier one."""
        return mx.get_peak_memory() > self._counter

    def peak_above(self, known: int) -> int | None:
        """The most that was active, if that beats `known`.

        A measured tie wins too: another thread's short evaluation may have seen this one's peak.
        """
        if self.is_measured:
            peak = mx.get_peak_memory()
            return peak if peak >= known else None
        if self._counter <= known:
            return None
        peak = mx.get_active_memory()
        if self.model and self.graph:
            peak = max(peak, self.active + self.model.rise(self.graph, headroom=self.room))
        return min(peak, self._counter) if peak > known else None
