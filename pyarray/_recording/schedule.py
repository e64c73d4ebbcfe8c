"""When to take a sample. That depends on what the program did, never on how long it took."""

import mlx.core as mx

from pyarray._inspection.lives import is_data_set
from pyarray._records.sample import Occasion, Sample

# Gaps grow by a quarter at first, so that sampling costs ever less of a run. Then they stay at a
# length that makes a sample cheap beside them, and in a very long run grow again, slowly.
_EARLY_SHARE, _LATE_SHARE = 4, 256
_STEADY_GAP, _GAP_FOR_EACH_ARRAY = 2048, 16
# While nothing is evaluated, a sample comes each time the births have grown by half. A data set
# of small arrays takes longer to sample than to make, so among one it waits for many more.
_FIRST_BIRTHS, _BIRTHS_FOR_EACH_SMALL_ARRAY = 16, 64
# A sample takes as long for each array as this many births do, which counts beyond a few arrays.
_BIRTHS_FOR_EACH_ARRAY, _FEW_ARRAYS = 32, 500
_SUDDEN_BYTES = 64 << 20


class Schedule:
    """Says when the next sample is due. Ticks and evaluations count from the recording's start."""

    def __init__(self) -> None:
        self.alarm = _FIRST_BIRTHS
        """The tick at which to take a sample if nothing is evaluated first."""
        self._next_evaluation = 1
        self._sudden = self._least_births = 0

    def occasion(self, ticks: int, evaluations: int, *, evaluated: bool) -> Occasion | None:
        if not evaluated:
            return Occasion.BIRTHS if ticks >= self.alarm else None
        self.alarm = self._alarm_after(ticks)
        if evaluations >= self._next_evaluation:
            return Occasion.EVALUATION
        return Occasion.MEMORY if _pool() > self._sudden else None

    def sampled(self, occasion: Occasion, ticks: int, evaluations: int, sample: Sample) -> None:
        small = sum(row.arrays for row in sample.rows if is_data_set(row))
        many = max(0, sample.totals.arrays - _FEW_ARRAYS)
        self._least_births = _BIRTHS_FOR_EACH_SMALL_ARRAY * small + _BIRTHS_FOR_EACH_ARRAY * many
        self.alarm = self._alarm_after(ticks)
        self._sudden = max(self._sudden, _pool() * 5 // 4 + _SUDDEN_BYTES)
        if occasion is Occasion.EVALUATION:
            arrays = sample.totals.arrays
            steady = max(_STEADY_GAP, _GAP_FOR_EACH_ARRAY * arrays, evaluations // _LATE_SHARE)
            self._next_evaluation = evaluations + min(evaluations // _EARLY_SHARE, steady)
        elif occasion is Occasion.BIRTHS:  # What was pending then may be about to be evaluated.
            self._next_evaluation = 0

    def _alarm_after(self, ticks: int) -> int:
        return ticks + max(_FIRST_BIRTHS, ticks // 2, self._least_births)


def _pool() -> int:
    return mx.get_active_memory() + mx.get_cache_memory()
