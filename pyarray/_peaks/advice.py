"""How to lower a peak, from what it was made of, and what that would save."""

from typing import NamedTuple

from pyarray._base.paths import ANY_ITEM, is_within
from pyarray._base.text import counted, format_bytes
from pyarray._records.advice import WORTHWHILE, Advice, AdviceKind
from pyarray._records.peak import NEGLIGIBLE, Temporary
from pyarray._records.sample import Row
from pyarray._records.sums import HolderGroup, by_group

from .forecast import Offload
from .lowest import Lowest
from .moment import Moment, temporaries

# A buffer that lasts this many operations is waiting for something, and not passing through.
_LONG_WAIT = 10
# One step may take a few gradients, as a GAN's does. This many are several steps.
_MANY_GRADIENTS = 4
_MANY_BUFFERS = 8
# `--fit` changes no bit, so it comes first unless `--chunk` needs this many times less.
_FAR_LOWER = 2
_EACH_STEP = "Call mx.eval on the results of each step"
# What is left of a weight in half precision, and at 4 bits with a scale and a bias for each 64.
_IN_HALF = {"float32": 1 / 2, "float64": 1 / 4}
_QUANTIZED = {"float16": 4.5 / 16, "bfloat16": 4.5 / 16}


class Work(NamedTuple):
    """The facts about an evaluation that decide which advice applies."""

    released: int
    """The bytes that the evaluation gave back."""
    gradients: int
    """How many gradients were taken since the evaluation before."""
    trains: bool


def _about(kind: AdviceKind, start: str, row: Temporary, saving: int) -> Advice:
    """Return advice that ends by naming a temporary, with its module or else its line."""
    if row.module:
        return Advice(kind, f"{start}{row._what} in ", row._path, saving=saving)
    return Advice(kind, f"{start}{row._what} {row._where}".rstrip(), saving=saving)


def on_evaluation(top: Moment, peak: int, work: Work) -> Advice | None:
    """Return advice on the buffers that an evaluation had made at its highest moment."""
    return _cure(top, WORTHWHILE * peak, work) or _less_work(top, WORTHWHILE * peak, work.trains)


def _cure(top: Moment, least: float, work: Work) -> Advice | None:
    inputs = sum(buffer.bytes for buffer in top.inputs)
    passing = sum(buffer.bytes for buffer in top.made if not buffer.is_result)
    if min(work.released, inputs) >= least:
        step = f"evaluate more often: one pending graph kept its inputs until here. {_EACH_STEP}"
        return Advice(AdviceKind.CURE, step, saving=inputs + passing)
    # The probe cannot tell a checkpoint's call from a gradient's.
    if passing >= least and work.gradients >= _MANY_GRADIENTS and not top.has_checkpoints:
        waited = f"{counted(work.gradients, 'gradient')} waited in one pending graph"
        step = f"evaluate more often: {waited}. {_EACH_STEP}"
        return Advice(AdviceKind.CURE, step, saving=passing)
    sliced = temporaries(buffer for buffer in top.made if buffer.is_sliced)
    if sliced and sliced[0].bytes >= least:
        step = "slice first, since only a slice of the result is used: "
        return _about(AdviceKind.CURE, step, sliced[0], sum(row.bytes for row in sliced))
    return None


def _less_work(top: Moment, least: float, trains: bool) -> Advice | None:
    passing = [buffer for buffer in top.made if not buffer.is_result]
    if (total := sum(buffer.bytes for buffer in passing)) < least:
        results = [buffer for buffer in top.made if buffer.is_result]
        if (total := sum(buffer.bytes for buffer in results)) < least:
            return None
        largest = temporaries(results)[0]
        return _about(AdviceKind.OTHER, "make the results smaller: ", largest, total)
    waiting = [buffer.bytes for buffer in passing if buffer.wait >= _LONG_WAIT]
    if trains and len(waiting) >= _MANY_BUFFERS // 2 and 2 * sum(waiting) >= total:
        step = "use a smaller batch: activations waited for the backward pass"
        return Advice(AdviceKind.OTHER, step, saving=total)
    largest = temporaries(passing)[0]
    if largest.arrays >= _MANY_BUFFERS and not trains and not top.has_checkpoints:
        step = "evaluate more often, or chunk the input: MLX ran ahead and held "
        return _about(AdviceKind.OTHER, step, largest, total)
    return _about(AdviceKind.BY_HAND, "chunk or tile the input of ", largest, total)


def on_weights(rows: list[Row], peak: int) -> Advice | None:
    """Return advice on making the weights smaller, if they are most of the peak."""
    weights = [row for row in rows if row.is_weights and not row.pending]
    if 2 * (total := sum(row.nbytes for row in weights)) <= peak:
        return None
    for how, shares in (
        ("in half precision", _IN_HALF),
        ("at 4 bits, with nn.quantize", _QUANTIZED),
    ):
        left = sum(row.nbytes * shares.get(row.dtype or "", 1) for row in weights)
        if total - left >= WORTHWHILE * total:
            step = f"load the weights {how}: {format_bytes(left)} in place of {format_bytes(total)}"
            return Advice(AdviceKind.SMALLER_WEIGHTS, step, saving=total - left)
    step = "use a smaller model: its weights are small already"
    return Advice(AdviceKind.OTHER, step, saving=total)


def _on_held(groups: list[HolderGroup], rest: int) -> Advice:
    """Return advice on the largest holder, unless the `rest` of the peak is larger still."""
    if not groups or rest > groups[0].bytes:
        took = f"it took {format_bytes(rest)} beyond what was held"
        step = f"chunk or tile the work of this line: {took}"
        return Advice(AdviceKind.BY_HAND, step, saving=rest)
    path, amount = groups[0].path, groups[0].bytes
    if path[-1] == ANY_ITEM and not groups[0].rows[0].is_weights:
        start, end = "keep less of each entry in ", ", or fewer entries"
    else:
        start, end = "make ", " smaller, or give it a smaller dtype"
    return Advice(AdviceKind.OTHER, start, path, end, amount)


def choose(
    peak: int,
    held: int,
    unused: list[HolderGroup],
    used: list[Row],
    found: tuple[Advice | None, Advice | None],
    lowest: tuple[Lowest | None, Lowest | None, Offload | None],
) -> list[Advice]:
    """Return the advice on a peak, best first. `found` is from `on_evaluation` and `on_weights`."""
    (on_work, weights), (fit, chunk, offload) = found, lowest
    if unused and unused[0].bytes >= WORTHWHILE * peak:
        path, end = unused[0].path, " first: it was not used then or later"
        is_partly_used = any(is_within(row.path, path) for row in used)
        start = "drop the unused part of " if is_partly_used else "drop "
        on_work = Advice(AdviceKind.CURE, start, path, end, unused[0].bytes)
    cures = [on_work] if on_work and on_work.kind is AdviceKind.CURE else []
    other = weights or (None if cures else on_work or _on_held(by_group(used), peak - held))
    if chunk and other and other.kind is AdviceKind.BY_HAND:
        other = None
    commands = [_command("--fit", "results", peak, fit)] if fit else []
    if chunk:
        place = 1 if fit and fit.bytes < _FAR_LOWER * chunk.bytes else 0
        commands.insert(place, _command("--chunk", "results but for rounding", peak, chunk))
    if offload:
        commands.append(_offload_command(peak, offload))
    return [*cures, *commands, *([other] if other else [])]


def _command(option: str, same: str, peak: int, lowest: Lowest) -> Advice:
    work = round(lowest.work, 1)
    cost = f"with {'the same' if work == 1 else 'less'} arithmetic"
    cost = f"for {work}x the arithmetic" if work > 1 else cost
    gain = f"gives the same {same}, {cost} (saves {format_bytes(peak - lowest.bytes)})"
    if lowest.bytes >= (1 - WORTHWHILE) * peak:  # The run went over a soft budget.
        gain = "has a budget that the whole run meets"
    budget = format_bytes(lowest.bytes)
    return Advice(AdviceKind.COMMAND, f'pyarray run {option} --budget "{budget}" {gain}')


def _offload_command(peak: int, offload: Offload) -> Advice:
    usual, most = format_bytes(offload.usual_read), format_bytes(offload.most_read)
    reads = f"about {usual} for each evaluation"
    if offload.usual_read < NEGLIGIBLE * offload.most_read:
        reads = f"up to {most} for an evaluation, and next to nothing for most"
    elif 2 * offload.usual_read < offload.most_read:
        reads = f"about {usual} for most evaluations, and up to {most}"
    if not offload.most_read:
        reads = "each weight only to convert it"
    gain = f"gives the same results, and reads {reads} (saves {format_bytes(peak - offload.bytes)})"
    if offload.bytes >= (1 - WORTHWHILE) * peak:  # The run went over a soft budget.
        gain = "has a budget that the whole run meets"
    budget = format_bytes(offload.bytes)
    return Advice(AdviceKind.COMMAND, f'pyarray run --offload --budget "{budget}" {gain}')


def once_offloaded(peak: int, offload: Offload | None) -> list[Advice]:
    """Return the advice on a run that offloaded. Whatever else it saved, weights would take."""
    if offload:
        return [_offload_command(peak, offload)]
    step = (
        "weights are kept in what the budget leaves: a lower one reads more, and a higher one less"
    )
    return [Advice(AdviceKind.OTHER, step)]
