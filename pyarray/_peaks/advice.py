"""How to lower a peak, and what that would save.

Each function here is one piece of advice. It looks at the memory of one role, and yields nothing
unless the advice applies. `choose` picks among them.
"""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from pyarray._base.paths import ANY_ITEM, StepKind, is_within
from pyarray._base.text import counted, format_bytes
from pyarray._records.advice import LEAST_SAVING, WORTHWHILE, Advice, AdviceKind
from pyarray._records.peak import Role, Temporary
from pyarray._records.sums import HolderGroup, by_group

from .moment import Buffer, temporaries
from .roles import GROUP_SIZE, Part, groups

# One step may take a few gradients, as a GAN's does. This many are several steps.
_MANY_GRADIENTS = 4
_MANY_BUFFERS = 8
_EACH_STEP = "Call mx.eval on the results of each step"
_FLOAT_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
_OF_NO_MODEL = Role.DATA, Role.TEMPORARY
_WITHOUT_INPUT = "RandomBits", "Full", "Arange"


class Work(NamedTuple):
    """The facts about an evaluation that decide which advice applies."""

    inputs: list[Buffer]
    """The inputs that only the graph held, less the old values of its results."""
    made: list[Buffer]
    of_the_data: list[Buffer]
    """Those of `made` that are temporary, and whose size follows the program's data."""
    widened_weights: list[Part]
    released: int
    """The bytes that the evaluation gave back."""
    gradients: int
    """How many gradients were taken since the evaluation before."""
    has_checkpoints: bool
    trains: bool
    has_a_batch: bool


class Option(NamedTuple):
    """Advice, with the size of the memory that it is about."""

    bytes: int
    advice: list[Advice]


def _total(buffers: Iterable[Buffer]) -> int:
    return sum(buffer.bytes for buffer in buffers)


def _size(parts: Iterable[Part]) -> int:
    return sum(part.row.kept_bytes for part in parts)


def _largest_holder(parts: Iterable[Part]) -> HolderGroup:
    return by_group(part.row for part in parts)[0]


def _in_mlx_lm(options: str) -> str:
    """Return how mlx-lm spells a step, if the program uses it."""
    return f" (in mlx-lm, {options})" if "mlx_lm" in sys.modules else ""


def _only(advice: Advice) -> Option:
    return Option(int(advice.saving or 0), [advice])


def _about(kind: AdviceKind, start: str, row: Temporary, saving: int) -> Option:
    """Return advice that ends by naming a temporary, with its module or else its line."""
    if row.module:
        return _only(Advice(kind, f"{start}{row._what} in ", row._path, saving=saving))
    return _only(Advice(kind, f"{start}{row._what} {row._where}".rstrip(), saving=saving))


# Advice on what an evaluation allocated. It is worked out at once, since there can be a million
# buffers.


def on_evaluation(work: Work, most: int) -> list[Option]:
    """Return the advice on an evaluation, whose graph had at `most` so many bytes."""
    pieces = _kept_inputs, _many_gradients, _slices, _loads, _wide_copies, _temporaries, _results
    return [
        Option(size, [replace(each, saving=min(each.saving or 0, most)) for each in advice])
        for piece in pieces
        for size, advice in piece(work)
    ]


def _kept_inputs(work: Work) -> Iterator[Option]:
    by_last_reader = Counter[int]()
    for buffer in work.inputs:
        by_last_reader[buffer.wait] += buffer.bytes * (buffer.role is Role.DATA)
    # What one operation reads is there at once, however often the program evaluates.
    inputs = by_last_reader.total()
    if 2 * max(by_last_reader.values(), default=0) <= inputs <= 2 * work.released and inputs:
        step = f"evaluate more often: one pending graph kept its inputs until here. {_EACH_STEP}"
        saving = inputs + _total(work.of_the_data)
        yield Option(inputs, [Advice(AdviceKind.CURE, step, saving=saving)])


def _many_gradients(work: Work) -> Iterator[Option]:
    # The probe cannot tell a checkpoint's call from a gradient's.
    if work.gradients >= _MANY_GRADIENTS and not work.has_checkpoints:
        waited = f"{counted(work.gradients, 'gradient')} waited in one pending graph"
        saving = _total(buffer for buffer in work.made if not buffer.is_result)
        step = f"evaluate more often: {waited}. {_EACH_STEP}"
        yield _only(Advice(AdviceKind.CURE, step, saving=saving))


def _slices(work: Work) -> Iterator[Option]:
    kept = (each for each in work.made if each.is_result and each.role in _OF_NO_MODEL)
    computed = [*work.of_the_data, *kept]  # A slice that is a result keeps its whole buffer.
    if sliced := temporaries(buffer for buffer in computed if buffer.is_sliced):
        step = "slice first, since only a slice of the result is used: "
        option = _about(AdviceKind.CURE, step, sliced[0], sum(row.bytes for row in sliced))
        yield option._replace(bytes=sliced[0].bytes)


def _loads(work: Work) -> Iterator[Option]:
    waiting = [each for each in work.made if each.role is Role.LOADING and not each.is_result]
    if waiting[1:]:
        saving = _total(waiting) - max(buffer.bytes for buffer in waiting)
        step = "evaluate the weights one layer at a time: MLX ran ahead and held "
        yield _about(AdviceKind.OTHER, step, temporaries(waiting)[0], saving)


def _wide_copies(work: Work) -> Iterator[Option]:
    if copies := work.widened_weights:
        start = "give the inputs and all weights one dtype: MLX copied the weights of "
        end, path = " to a wider one", _largest_holder(copies).path
        yield _only(Advice(AdviceKind.OTHER, start, path, end, _size(copies)))


def _temporaries(work: Work) -> Iterator[Option]:
    if not (total := _total(work.of_the_data)):
        return
    if work.trains:
        waiting = _total(each for each in work.of_the_data if each.role is Role.ACTIVATIONS)
        less = "a smaller batch" if work.has_a_batch else "shorter sequences or smaller inputs"
        why = "activations waited for the backward pass"
        why = why if waiting >= WORTHWHILE * total else "the backward pass needs room for its work"
        yield _only(Advice(AdviceKind.OTHER, f"use {less}: {why}", saving=total))
        return
    largest = temporaries(work.of_the_data)[0]
    is_one_for_each_layer = any(step.stands_for_many for step in largest._path)
    if largest.arrays >= _MANY_BUFFERS and not (is_one_for_each_layer or work.has_checkpoints):
        step = "evaluate more often, or chunk the input: MLX ran ahead and held "
        yield _about(AdviceKind.OTHER, step, largest, total)
    else:
        what = "work on" if largest.operation in _WITHOUT_INPUT else "input of"
        yield _about(AdviceKind.BY_HAND, f"chunk or tile the {what} ", largest, total)


def _results(work: Work) -> Iterator[Option]:
    results = [buffer for buffer in work.made if buffer.role is Role.DATA]
    if results and not work.trains:  # A training step's results are as large as what it trains.
        step = "make the results smaller: "
        yield _about(AdviceKind.BY_HAND, step, temporaries(results)[0], _total(results))


def without_a_graph(beyond_held: int) -> Option:
    took = f"it took {format_bytes(beyond_held)} beyond what was held"
    step = f"chunk or tile the work of this line: {took}"
    return _only(Advice(AdviceKind.BY_HAND, step, saving=beyond_held))


# Advice on what the program held. It is worked out last, once it is known what went unused.


def on_unused(unused: list[Part], used: list[Part]) -> Iterator[Option]:
    holders = by_group((part.row for part in unused), beside=(part.row for part in used))
    for group in (each for each in holders if each.path[0].kind is not StepKind.UNNAMED):
        path, start, end = group.path, "drop ", " first: it was not used then or later"
        if path[0].kind is StepKind.CYCLE:
            start, end = "call gc.collect() first: ", " was garbage"
        elif any(is_within(part.row.path, path) for part in used):
            start = "drop the unused part of "
        yield _only(Advice(AdviceKind.CURE, start, path, end, group.bytes))


def on_conversion(saving: int) -> Option:
    step = (
        f"load the weights lazily{_in_mlx_lm('lazy=True')}, since they were evaluated only to be "
        "converted. Drop the originals, and then evaluate one layer at a time"
    )
    return _only(Advice(AdviceKind.CURE, step, saving=saving))


def on_parts(parts: list[Part]) -> Iterator[Option]:
    pieces = {Role.WEIGHTS: _weights, Role.CACHE: _cache, Role.OPTIMIZER: _optimizer}
    for role, piece in pieces.items():
        if same := [part for part in parts if part.role is role]:
            yield from piece(same)
    for group in groups(parts, Role.DATA):
        yield from _data(group)


def _in_half(part: Part) -> float:
    return part.row.kept_bytes * 2 / _FLOAT_BYTES.get(part.row.dtype or "", 2)


def _in_4_bits(part: Part) -> float:
    """Return the part's size with half a byte an element, and a scale and a bias for each group."""
    itemsize = _FLOAT_BYTES.get(part.row.dtype or "")
    share = 0.5 / itemsize + 2 / GROUP_SIZE if itemsize and part.can_quantize else 1
    return part.row.kept_bytes * share


def _is_packed(parts: list[Part]) -> bool:
    """Whether the parts are quantized already. Their scales and biases are then the only floats."""
    return 2 * _size(part for part in parts if part.row.dtype not in _FLOAT_BYTES) >= _size(parts)


def _in_place_of(left: float, total: int) -> str:
    return f"{format_bytes(left)} in place of {format_bytes(total)}"


def _weights(parts: list[Part]) -> Iterator[Option]:
    total = _size(parts)
    ways = ("in half precision", _in_half), ("at 4 bits, with nn.quantize", _in_4_bits)
    for how, size_of in () if _is_packed(parts) else ways:
        if total - (left := sum(map(size_of, parts))) >= WORTHWHILE * total:
            step = (
                f"load the weights {how}: {_in_place_of(left, total)}. Load them lazily, and "
                "convert them before you evaluate them"
            )
            yield Option(total, [Advice(AdviceKind.SMALLER_WEIGHTS, step, saving=total - left)])
            return
    yield _only(Advice(AdviceKind.OTHER, "use a smaller model", saving=total))


def _cache(parts: list[Part]) -> Iterator[Option]:
    total, path, advice = _size(parts), _largest_holder(parts).path, []
    if 2 * (left := sum(map(_in_4_bits, parts))) <= total:
        how = _in_mlx_lm("kv_bits=4 and quantized_kv_start=0, with no window")
        end = f" to 4 bits{how}: {_in_place_of(left, total)}"
        advice.append(Advice(AdviceKind.OTHER, "quantize the KV cache ", path, end, total - left))
    half = max(part.positions for part in parts) // 2
    left = sum(part.row.kept_bytes * min(1, half / max(1, part.positions)) for part in parts)
    window = f"RotatingKVCache({half}) for each KVCache, since many models ignore max_kv_size"
    how = "by a shorter sequence"
    # mlx-lm has no window for a quantized cache.
    how += "" if _is_packed(parts) else f" or a window{_in_mlx_lm(window)}"
    end = f" to {counted(half, 'position')}, {how}: {_in_place_of(left, total)}"
    start, subject = ("bound it", ()) if advice else ("bound the KV cache ", path)
    yield Option(total, [*advice, Advice(AdviceKind.OTHER, start, subject, end, total - left)])


def _optimizer(parts: list[Part]) -> Iterator[Option]:
    start, end = "train fewer weights, with freeze() or LoRA: ", " keeps state for each of them"
    yield _only(Advice(AdviceKind.OTHER, start, _largest_holder(parts).path, end, _size(parts)))


def _data(group: HolderGroup) -> Iterator[Option]:
    largest = max(group.rows, key=lambda row: row.kept_bytes)
    rounds = {life[1] for row in group.rows for life in row.lives or ()}
    if largest.pending > largest.slices and largest.kept_bytes > 2 * largest.nbytes:
        start, end = "evaluate ", " at each step: its pending graph kept its inputs"
    elif len(rounds) > 1 and (group.path[-1] == ANY_ITEM or largest.is_weights):
        start, end = "keep less of each entry in ", ", or fewer entries"
    elif group.path[0].kind is StepKind.UNNAMED:
        return
    else:
        is_wide = _FLOAT_BYTES.get(largest.dtype or "", 0) > 2
        start, end = "make ", " smaller" + ", or give it a smaller dtype" * is_wide
    yield _only(Advice(AdviceKind.OTHER, start, group.path, end, group.bytes))


def choose(
    peak: int, options: list[Option], commands: list[Advice], *, can_chunk: bool
) -> list[Advice]:
    """Return the advice on a peak: the first cure, the commands, and that on its largest part."""
    large = [
        Option(size, worth_it)
        for size, advice in options
        if (worth_it := [each for each in advice if (each.saving or 0) >= LEAST_SAVING])
        and size >= WORTHWHILE * peak
    ]
    cure = next((each.advice for each in large if each.advice[0].kind is AdviceKind.CURE), [])
    others = [each for each in large if each.advice[0].kind is not AdviceKind.CURE]
    if cure:  # After a cure the peak is another one, but it has the same weights.
        on_weights = [each for each in others if each.advice[0].kind is AdviceKind.SMALLER_WEIGHTS]
        others = [each for each in on_weights if 2 * each.bytes > peak]
    other = max(others, key=lambda each: each.bytes).advice if others else []
    if can_chunk and other and other[0].kind is AdviceKind.BY_HAND:
        other = []
    return [*cure, *commands, *other]
