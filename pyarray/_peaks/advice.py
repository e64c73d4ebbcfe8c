"""How to lower a peak, from what it was made of, and what that would save."""

from typing import NamedTuple

from pyarray._base.text import counted, format_bytes
from pyarray._records.advice import WORTHWHILE, Advice
from pyarray._records.peak import Temporary
from pyarray._records.sample import Row
from pyarray._records.sums import HolderGroup, by_group, is_within

from .lowest import Lowest
from .moment import Moment, temporaries

# A buffer that lasts this many operations is waiting for something, and not passing through.
_LONG_WAIT = 10
# One step may take a few gradients, as a GAN's does. This many are several steps.
_MANY_GRADIENTS = 4
_MANY_BUFFERS = 8
# `--fit` changes no bit, so it comes first unless `--chunk` needs this many times less.
_FAR_LOWER = 2
_OR, _RUN, _LOAD, _BY_HAND = ". Or ", "pyarray run", "load the weights", "chunk or tile"
_EACH_STEP = "Call mx.eval on the results of each step"
# What is left of a weight in half precision, and at 4 bits with a scale and a bias for each 64.
_IN_HALF = {"float32": 1 / 2, "float64": 1 / 4}
_QUANTIZED = {"float16": 4.5 / 16, "bfloat16": 4.5 / 16}


class Work(NamedTuple):
    """What led to an evaluation."""

    released: int
    """The bytes that it gave back."""
    gradients: int
    """How many were taken since the evaluation before."""
    trains: bool


def _named(row: Temporary) -> str:
    return f"{row._what} in {row.module}" if row.module else f"{row._what} {row._where}".rstrip()


def on_evaluation(top: Moment, peak: int, work: Work) -> Advice | None:
    return _cure(top, WORTHWHILE * peak, work) or _less_work(top, WORTHWHILE * peak, work.trains)


def _cure(top: Moment, least: float, work: Work) -> Advice | None:
    inputs = sum(buffer.bytes for buffer in top.inputs)
    passing = sum(buffer.bytes for buffer in top.made if not buffer.is_result)
    if min(work.released, inputs) >= least:
        step = f"evaluate more often: one pending graph kept its inputs until here. {_EACH_STEP}"
        return Advice(step, inputs + passing, is_cure=True)
    # The probe cannot tell a checkpoint's call from a gradient's.
    if passing >= least and work.gradients >= _MANY_GRADIENTS and not top.has_checkpoints:
        waited = f"{counted(work.gradients, 'gradient')} waited in one pending graph"
        return Advice(f"evaluate more often: {waited}. {_EACH_STEP}", passing, is_cure=True)
    sliced = temporaries(buffer for buffer in top.made if buffer.is_sliced)
    if sliced and sliced[0].bytes >= least:
        step = f"slice first, since only a slice of the result is used: {_named(sliced[0])}"
        return Advice(step, sum(row.bytes for row in sliced), is_cure=True)
    return None


def _less_work(top: Moment, least: float, trains: bool) -> Advice | None:
    passing = [buffer for buffer in top.made if not buffer.is_result]
    if (total := sum(buffer.bytes for buffer in passing)) < least:
        results = [buffer for buffer in top.made if buffer.is_result]
        if (total := sum(buffer.bytes for buffer in results)) < least:
            return None
        return Advice(f"make the results smaller: {_named(temporaries(results)[0])}", total)
    waiting = [buffer.bytes for buffer in passing if buffer.wait >= _LONG_WAIT]
    if trains and len(waiting) >= _MANY_BUFFERS // 2 and 2 * sum(waiting) >= total:
        return Advice("use a smaller batch: activations waited for the backward pass", total)
    largest = temporaries(passing)[0]
    if largest.arrays >= _MANY_BUFFERS and not trains and not top.has_checkpoints:
        ahead = f"MLX ran ahead and held {_named(largest)}"
        return Advice(f"evaluate more often, or chunk the input: {ahead}", total)
    return Advice(f"{_BY_HAND} the input of {_named(largest)}", total)


def on_weights(rows: list[Row], peak: int) -> Advice | None:
    """If they are most of the peak."""
    weights = [row for row in rows if row.is_weights and not row.pending]
    if 2 * (total := sum(row.nbytes for row in weights)) <= peak:
        return None
    for how, shares in (
        ("in half precision", _IN_HALF),
        ("at 4 bits, with nn.quantize", _QUANTIZED),
    ):
        left = sum(row.nbytes * shares.get(row.dtype or "", 1) for row in weights)
        if total - left >= WORTHWHILE * total:
            step = f"{_LOAD} {how}: {format_bytes(left)} in place of {format_bytes(total)}"
            return Advice(step, total - left)
    return Advice("use a smaller model: its weights are small already", total)


def _on_held(parts: list[HolderGroup], rest: int) -> Advice:
    if not parts or rest > parts[0].bytes:
        return Advice(
            f"{_BY_HAND} the work of this line: it took {format_bytes(rest)} beyond what was held",
            rest,
        )
    name, amount = parts[0].name, parts[0].bytes
    if name.endswith("[*]") and not parts[0].rows[0].is_weights:
        return Advice(f"keep less of each entry in {name}, or fewer entries", amount)
    return Advice(f"make {name} smaller, or give it a smaller dtype", amount)


def choose(
    peak: int,
    held: int,
    unused: list[HolderGroup],
    used: list[Row],
    found: tuple[Advice | None, Advice | None],
    fit: Lowest | None,
    chunk: Lowest | None,
) -> str:
    """`found` is from `on_evaluation` and `on_weights`."""
    on_work, weights = found
    if unused and unused[0].bytes >= WORTHWHILE * peak:
        name = unused[0].name
        if any(is_within("".join(row.path), name) for row in used):
            name = f"the unused part of {name}"
        step = f"drop {name} first: it was not used then or later"
        on_work = Advice(step, unused[0].bytes, is_cure=True)
    cures = [str(on_work)] if on_work and on_work.is_cure else []
    other = weights or (None if cures else on_work or _on_held(by_group(used), peak - held))
    if chunk and other and other.step.startswith(_BY_HAND):
        other = None
    commands = [_command("--fit", "results", peak, fit)] if fit else []
    if chunk:
        place = 1 if fit and fit.bytes < _FAR_LOWER * chunk.bytes else 0
        commands.insert(place, _command("--chunk", "results but for rounding", peak, chunk))
    return _OR.join([*cures, *commands, *([str(other)] if other else [])])


def _command(option: str, same: str, peak: int, lowest: Lowest) -> str:
    work = round(lowest.work, 1)
    cost = f"with {'the same' if work == 1 else 'less'} arithmetic"
    cost = f"for {work}x the arithmetic" if work > 1 else cost
    command = f'{_RUN} {option} --budget "{format_bytes(lowest.bytes)}"'
    if lowest.bytes >= (1 - WORTHWHILE) * peak:  # The run went over a soft budget.
        return f"{command} has a budget that the whole run meets"
    return f"{command} gives the same {same}, {cost} (saves {format_bytes(peak - lowest.bytes)})"


def in_place_of(earlier: str, cure: Advice) -> str:
    """What `choose` gave, once a finding is known. The commands and smaller weights still help."""
    kept = [each for each in earlier.split(_OR) if each.startswith((_RUN, _LOAD))]
    return _OR.join([str(cure), *kept])
