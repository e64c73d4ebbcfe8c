"""Which samples to compare, and how much they must show. Only here do kinds of recording differ."""

from dataclasses import dataclass, replace

from pyarray._records.recording import Recording, RecordingKind
from pyarray._records.sample import Occasion, Row, Sample

LEAST_BYTES = 128 << 10
# Healthy code drifts by a few KiB a step.
_LEAST_BYTES_A_STEP = 8 << 10
# Bytes can look flat while Metal's cap on the number of buffers comes near. A few steps that each
# keep a small result are far from it, so the count rises with the steps, up to a point.
LEAST_ARRAYS, _LEAST_ARRAYS_A_STEP, _ARRAYS_THAT_ALWAYS_COUNT = 32, 3, 100
_UNMARKED_STEPS = 32
# In place of `least_rounds`, or a count of traces. A library's caches are mostly bounded.
LEAST_IN_A_LIBRARY = 12
# A program that evaluates nothing can build this deep a graph on its way to its first evaluation.
_NODES_WHILE_BUILDING = 512


@dataclass(frozen=True)
class Thresholds:
    """How much growth makes a finding. The defaults are for a run with no named steps."""

    least_bytes: int
    least_arrays: int
    least_rises: int = 3
    """How often memory must have risen. Two rises can be a program's set-up and its first step."""
    least_rounds: int = 4
    """In how many different rounds a holder must have gained arrays."""
    least_sizes: int = 6
    """How many sizes a line must have asked for. A few requests each leave buffers in the cache."""
    allows_filling: bool = True
    """Whether to allow for a bounded cache that is still filling, which looks like a leak.

    Growth that slows down is then no finding, and more is needed where no line of the user's leads
    to it.
    """
    least_siblings: int = 5
    """How many new attributes or keys show that one object grows."""
    pause: float = 1 / 3
    """Growth has stopped once it has paused for this share of the time that it took."""
    step_is_named: bool = False
    """Whether the user named the steps. Then nothing should grow, even if it is in use."""


def comparable(recording: Recording) -> tuple[list[Sample], Thresholds]:
    """Return the samples to compare, and their thresholds.

    The samples are from like moments, which are the same in each run of the program.
    """
    samples, kind = list(map(_without_kept_weights, recording.samples)), recording.kind
    first, last = samples[0], samples[-1]
    steps = last.step - first.step or _UNMARKED_STEPS
    least_bytes = max(LEAST_BYTES, _LEAST_BYTES_A_STEP * steps)
    arrays = min(_ARRAYS_THAT_ALWAYS_COUNT, max(LEAST_ARRAYS, _LEAST_ARRAYS_A_STEP * steps))
    of_a_run = Thresholds(min(least_bytes, 2 * LEAST_BYTES), arrays)
    by_sizes = replace(of_a_run, least_rounds=3, allows_filling=False)
    if kind is RecordingKind.STEPS:
        between = replace(by_sizes, least_bytes=least_bytes, least_rises=2, least_sizes=2)
        # Each was taken after a wait.
        settled = [replace(sample, ticks=sample.step, in_flight=False) for sample in samples]
        return settled, replace(between, least_siblings=2, pause=0, step_is_named=True)
    is_lazy = kind is RecordingKind.RUN and _is_lazy(samples)
    left_out = {Occasion.END, Occasion.UNLOAD, *([] if is_lazy else [Occasion.BIRTHS])}
    if last.occasion == Occasion.END:
        left_out.add(Occasion.MEMORY)
    kept = [sample for sample in samples if sample.occasion not in left_out] or samples
    if kind is RecordingKind.CLOCK:  # Samples at fixed times can miss more of a rise.
        return kept, replace(by_sizes, least_sizes=3, pause=2)
    if is_lazy:
        return list(map(_without_building, kept)), of_a_run
    # The closing sample can be of the same moment as the last sample.
    is_repeat = len(kept) > 2 and kept[-1].evaluations == kept[-2].evaluations
    return [*kept[:-2], kept[-1]] if is_repeat else kept, of_a_run


def _without_kept_weights(sample: Sample) -> Sample:
    """Offloaded weights come and go as their budget has room, which is no growth."""
    if not any(row.kept_weights for row in sample.rows):
        return sample
    rows = [
        replace(row, buffer_bytes=row.buffer_bytes - row.kept_weights, spare_bytes=0)
        if row.kept_weights
        else row
        for row in sample.rows
    ]
    return replace(sample, rows=rows)


def _is_lazy(samples: list[Sample]) -> bool:
    """Whether most of the run came after its last evaluation, or the run had none."""
    first, last = samples[0].ticks, samples[-1].ticks
    since = next(e.ticks for e in samples if e.evaluations == samples[-1].evaluations)
    return last - since > since - first


def _without_building(sample: Sample) -> Sample:
    """Return the sample for a run that hardly evaluates: each birth counts as a round.

    The rows of a model that is being built are left out, since that is no growth.
    """
    rows = [
        replace(row, lives=row.lives and [(born, born, used) for born, _, used in row.lives])
        for row in sample.rows
        if not _is_being_built(row, sample)
    ]
    return replace(sample, rows=rows)


def _is_being_built(row: Row, sample: Sample) -> bool:
    if row.in_constructor:
        return True
    held = sample.unexplained_bytes if row.graph_bytes is None else row.graph_bytes
    is_shallow = (row.pending_nodes or 0) < _NODES_WHILE_BUILDING * row.pending
    return row.pending == row.arrays and is_shallow and held < LEAST_BYTES
