"""One line on how to lower a peak, from what it was made of."""

from typing import NamedTuple

from pyarray._inspection.wording import counted, size

from .lowest import Lowest
from .moment import Moment, temporaries
from .records import HeldAtPeak, Temporary

# Advice is given only for what is at least this share of the peak.
WORTHWHILE = 0.2
# A buffer that lasts this many operations is waiting for something, and not passing through.
_LONG_WAIT = 10
# One step may take a few gradients, as a GAN's does. This many are several steps.
_MANY_GRADIENTS = 4
_MANY_BUFFERS = 8
_HOLD_LESS = "hold less, or in a smaller dtype: most of this peak was"


class Advice(NamedTuple):
    text: str
    is_cure: bool = False
    """Whether it mends a mistake, at no cost. Then it comes before `--fit`."""


def _named(row: Temporary) -> str:
    return " ".join(filter(None, [row._what, row._where]))


def on_evaluation(
    top: Moment, peak: int, released: int, gradients: int, trains: bool
) -> Advice | None:
    """`gradients` were taken since the evaluation before, and `released` bytes given back by it."""
    if cure := _cure(top, WORTHWHILE * peak, released, gradients):
        return Advice(cure, is_cure=True)
    text = _less_work(top, WORTHWHILE * peak, trains)
    return Advice(text) if text else None


def _cure(top: Moment, least: float, released: int, gradients: int) -> str | None:
    inputs = sum(buffer.bytes for buffer in top.inputs)
    if min(released, inputs) >= least:
        return (
            f"evaluate more often: one pending graph kept {size(inputs)} of inputs until here. "
            "Call mx.eval on the results of each step"
        )
    passing = sum(buffer.bytes for buffer in top.made if not buffer.is_result)
    if passing >= least and gradients >= _MANY_GRADIENTS:
        return (
            f"evaluate more often: {counted(gradients, 'gradient')} waited in one pending graph. "
            "Call mx.eval on the results of each step"
        )
    sliced = temporaries(buffer for buffer in top.made if buffer.is_sliced)
    if sliced and sliced[0].bytes >= least:
        return f"slice first, since only a slice of the result is used: {_named(sliced[0])}"
    return None


def _less_work(top: Moment, least: float, trains: bool) -> str | None:
    passing = [buffer for buffer in top.made if not buffer.is_result]
    if (total := sum(buffer.bytes for buffer in passing)) < least:
        results = sum(buffer.bytes for buffer in top.made) - total
        return f"{_HOLD_LESS} held, or is the evaluation's result" if results >= least else None
    waiting = [buffer.bytes for buffer in passing if buffer.wait >= _LONG_WAIT]
    if trains and len(waiting) >= _MANY_BUFFERS // 2 and 2 * sum(waiting) >= total:
        amount = size(sum(waiting))
        return f"use a smaller batch: {amount} of activations waited for the backward pass"
    largest = temporaries(passing)[0]
    if largest.arrays >= _MANY_BUFFERS and not trains:
        return f"evaluate more often, or chunk the input: MLX ran ahead and held {_named(largest)}"
    return f"chunk or tile the input of {_named(largest)}"


def choose(
    peak: int, held: list[HeldAtPeak], for_evaluation: Advice | None, lowest: Lowest | None
) -> str:
    other = _without_fit(peak, held, for_evaluation)
    if not lowest:
        return other.text
    work = f"{lowest.work:.1f}x"
    cost = "with the same arithmetic" if work == "1.0x" else f"for {work} the arithmetic"
    fit = f'pyarray run --fit --budget "{size(lowest.bytes)}" gives the same results, {cost}'
    return f"{other.text}. Or {fit}" if other.is_cure else f"{fit}. Or {other.text}"


def _without_fit(peak: int, held: list[HeldAtPeak], for_evaluation: Advice | None) -> Advice:
    unused = [row for row in held if row.unused]
    if unused and sum(row.bytes for row in unused) >= WORTHWHILE * peak:
        holder, amount = unused[0].holder, size(unused[0].bytes)
        return Advice(f"drop {holder} first: its {amount} was not used then or later", is_cure=True)
    if for_evaluation:
        return for_evaluation
    rest = peak - sum(row.bytes for row in held)
    if rest >= WORTHWHILE * peak:
        beyond = f"{size(rest)} beyond what was held"
        return Advice(f"chunk or tile the work of this line: it took {beyond}")
    return Advice(f"{_HOLD_LESS} held before the evaluation")
