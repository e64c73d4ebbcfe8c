"""Giving each part of a peak its role, from who holds it and what the graph does with it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx

from pyarray._arrays.dtypes import dtype_name
from pyarray._inspection.lives import LiveRow, part_of
from pyarray._inspection.rows import LiveSample
from pyarray._probe import probe
from pyarray._records.peak import Role
from pyarray._records.sample import Row
from pyarray._records.sums import HolderGroup, by_group, container, grouped

from . import moment
from .moment import Buffer, Moment, Use

GROUP_SIZE = 64
"""How many elements share a scale and a bias when MLX quantizes with its defaults."""
# A convolution's kernel has fewer rows than this, and `nn.quantize` leaves it alone.
_LEAST_ROWS = 32
# A weight that waits to be converted is a cast, a transpose or two, and a `quantize`.
_NODES_OF_A_CONVERSION = 4
# An axis is the batch if this share of the activations have it first.
_MOST_ACTIVATIONS = 0.8
_RANDOM_KEY = (2,)
_OF_A_MODEL = Role.WEIGHTS, Role.LOADING
_PASSING = Role.TEMPORARY, Role.ACTIVATIONS
_EXTENSIONS = "Concatenate", "SliceUpdate", "Full"
_MODEL_STATE = Role.WEIGHTS, Role.OPTIMIZER


class Part(NamedTuple):
    """Memory of one holder and one role."""

    row: Row
    role: Role
    can_quantize: bool = False
    positions: int = 0
    """A cache's length along the sequence."""


class Held(NamedTuple):
    """A row that the program held both before the evaluation and after it."""

    live: LiveRow
    part: Part
    is_converted: bool
    """Whether the evaluation only converts these arrays into weights."""


class _Array(NamedTuple):
    live: LiveRow
    array: mx.array
    use: Use | None


def groups(parts: list[Part], role: Role, beside: Iterable[Part] = ()) -> list[HolderGroup]:
    """Return the parts of one role by holder, under names that tell them from those `beside` them.

    A model's name stands for its weights, so anything else in it gets a longer one.
    """
    weights = [p for p in parts if p.role is Role.WEIGHTS and role not in _OF_A_MODEL]
    others = (part.row for part in (*beside, *weights))
    return by_group((part.row for part in parts if part.role is role), others)


def arrays_of(sample: LiveSample) -> list[mx.array]:
    return [array for _, members in sample.members for array in members]


class Roles:
    """The roles at one moment, which is about the `arrays_of` the sample. Do not keep this object.

    `cache_axes` has the sequence's axis for each line that is known to make a cache, and gains any
    new ones. So a cache is known in an evaluation that does not extend it, too.
    """

    def __init__(
        self, sample: LiveSample, top: Moment, cache_axes: dict[str, int], *, has_products: bool
    ) -> None:
        self._sample, self._top, self._has_products = sample, top, has_products
        rows = [live for live, members in sample.members for _ in members]
        self._arrays = list(map(_Array, rows, arrays_of(sample), top.arrays))
        self._by_row = grouped(self._arrays, lambda each: id(each.live))
        self._in_optimizers = set(map(id, probe.arrays_under(sample.optimizers)))
        self._cache_axes = cache_axes
        self._axes = self._caches()
        self._parts = {id(live): self._part(live) for live in sample.live_rows}

    def _caches(self) -> dict[int, int]:
        """Return the sequence's axis for each row that is a cache, by the row's id.

        A cache is extended, and attention reads it. A prompt's last layer may not come to that, so
        any array counts that grows in the same holder.
        """
        growing = [
            (live, use.growing_axis, use.is_attended)
            for live, _, use in self._arrays
            if use and use.growing_axis is not None
        ]
        attended = {container(live.row) for live, _, is_attended in growing if is_attended}
        found = [(live, axis) for live, axis, _ in growing if container(live.row) in attended]
        self._cache_axes |= {live.row.site: axis for live, axis in found if live.row.site}
        sites = ((live, live.row.site) for live, _ in self._sample.members)
        known = [(live, self._cache_axes[site]) for live, site in sites if site in self._cache_axes]
        return {id(live): axis for live, axis in known + found}

    def _part(self, live: LiveRow) -> Part:
        row, members = live.row, self._by_row.get(id(live), [])
        arrays = [each.array for each in members]
        if arrays and id(arrays[0]) in self._in_optimizers:
            return Part(row, Role.OPTIMIZER)
        if (axis := self._axes.get(id(live))) is not None and axis < arrays[0].ndim - 1:
            shape = arrays[0].shape
            return Part(row, Role.CACHE, self._can_quantize_cache(shape), shape[axis])
        if not row.is_weights:  # A model can also be a dict of loaded arrays, and some functions.
            is_a_model = any(use and use.is_loaded and use.is_factor for *_, use in members)
            return Part(row, Role.WEIGHTS if is_a_model or row.kept_weights else Role.DATA)
        if (row.graph_bytes or 0) > row.buffer_bytes:  # Most of it is inputs of pending weights.
            is_shallow = (row.pending_nodes or 0) <= _NODES_OF_A_CONVERSION * row.pending
            return Part(row, Role.LOADING if is_shallow else Role.DATA)
        is_trained = live.is_result and self._top.trains
        matrices = sum(array.nbytes for array in arrays if _can_quantize(array.shape))
        return Part(row, Role.WEIGHTS, 2 * matrices > row.nbytes and not is_trained)

    def _can_quantize_cache(self, shape: Sequence[int]) -> bool:
        """Whether a cache's rows are whole groups, and every layer has one kind of cache.

        A cache with a window is made by another function, and can seldom be quantized.
        """
        stacks = (probe.birth_stack(self._by_row[row][0].array) for row in self._axes)
        makers = {stack.calls[0][0] for stack in stacks if stack}
        return shape[-1] % GROUP_SIZE == 0 and len(makers) <= 1

    def _role_of(self, place: int | None) -> Role | None:
        return None if place is None else self._parts[id(self._arrays[place].live)].role

    def held(self) -> list[Held]:
        found = []
        for live in self._sample.live_rows:
            if live.is_result or not live.row.kept_bytes:
                continue
            part, members = self._parts[id(live)], self._by_row.get(id(live), [])
            converted = sum(
                array.nbytes
                for _, array, use in members
                if use and self._is_converted(use, array.shape, dtype_name(array.dtype))
            )
            if is_converted := 2 * converted > live.row.nbytes and part.role is not Role.CACHE:
                # An input counts as used. What matters for these is any use after this one.
                live = replace(live, lives=[probe.life(each.array) for each in members])
            found.append(Held(live, part, is_converted))
        return found

    def _is_converted(self, data: Buffer | Use, shape: Iterable[int], dtype: str) -> bool:
        """Whether an input's only use is to be turned into a weight of another shape or dtype."""
        if data.becomes is None or data.readers > 1 or self._top.trains:
            return False
        _, result, use = self._arrays[data.becomes]
        if _kind(result) == (tuple(shape), dtype) or self._role_of(data.becomes) is Role.CACHE:
            return False
        is_checkpoint = data.is_loaded or bool(use and use.operation == "Quantize")
        is_weight = self._role_of(data.becomes) is Role.WEIGHTS
        return is_weight or (is_checkpoint and not self._has_products)

    def inputs(self) -> tuple[list[Part], list[Buffer]]:
        """Split the inputs that only the graph held: those that a result replaces, and the rest.

        The former go by the holders of those results, whose old values they are.
        """
        free = defaultdict(list)
        # One fused operation can make a weight and its moments. If fewer inputs than results have
        # that shape, the one that the forward pass reads too is the weight.
        for place in sorted(self._results(), key=lambda i: self._role_of(i) is not Role.WEIGHTS):
            free[self._operation_of(place), _kind(self._arrays[place].array)].append(place)
        replaced, others = defaultdict(list), []
        for buffer in sorted(self._top.inputs, key=lambda buffer: -buffer.readers):
            if (result := buffer.becomes) is None:
                others.append(buffer)
            elif self._role_of(result) is Role.CACHE:
                replaced[id(self._arrays[result].live)].append(buffer)
            elif self._is_converted(buffer, buffer.shape, buffer.dtype):
                others.append(buffer._replace(role=Role.LOADING))
            elif places := free[self._operation_of(result), (tuple(buffer.shape), buffer.dtype)]:
                replaced[id(self._arrays[places.pop(0)].live)].append(buffer)
            else:
                others.append(buffer)
        parts = [
            self._with_buffers(row, same, site)
            for row, buffers in replaced.items()
            for site, same in moment.by_site(buffers).items()
        ]
        return parts, others

    def _results(self) -> list[int]:
        """Return the places of the results that are a training step's new state."""
        return [
            place
            for place, each in enumerate(self._arrays)
            if each.live.is_result
            and not self._is_gradient(place)
            and (self._top.trains or self._role_of(place) in _MODEL_STATE)
        ]

    def _operation_of(self, place: int) -> int | None:
        use = self._arrays[place].use
        return use.first_sibling if use else None

    def made(self) -> tuple[list[Part], list[Buffer]]:
        """Return what the evaluation had allocated: its results by holder, and every buffer."""
        buffers = [each._replace(role=self._role_of_new(each)) for each in self._top.made]
        by_row = defaultdict(list)
        for buffer in buffers:
            result = buffer.becomes if buffer.owner is None else buffer.owner
            if result is not None and buffer.role is self._role_of(result):
                by_row[id(self._arrays[result].live)].append(buffer)
        return [self._with_buffers(row, same, None) for row, same in by_row.items()], buffers

    def _with_buffers(self, row_id: int, buffers: list[Buffer], site: str | None) -> Part:
        """Return a part that has these buffers, under the holder and the role of a row."""
        part = self._parts[row_id]
        row = part_of(part.row, len(buffers), sum(buffer.bytes for buffer in buffers))
        return part._replace(row=replace(row, site=site))

    def _role_of_new(self, buffer: Buffer) -> Role:
        owners, successors = self._role_of(buffer.owner), self._role_of(buffer.becomes)
        if buffer.role is Role.LOADING and owners in (None, Role.DATA):
            return Role.LOADING
        if owners:
            return Role.TEMPORARY if self._is_gradient(buffer.owner) else owners
        if successors is Role.CACHE and buffer.operation in _EXTENSIONS:
            return Role.CACHE
        is_loading = successors is Role.WEIGHTS and not self._top.trains
        return Role.LOADING if is_loading else buffer.role

    def _is_gradient(self, place: int | None) -> bool:
        use = None if place is None else self._arrays[place].use
        return bool(use and use.is_gradient)

    def _is_update(self, buffer: Buffer) -> bool:
        """Whether the buffer is on the way to a new weight, or to other state that a step keeps."""
        if buffer.becomes is None or self._is_gradient(buffer.becomes):
            return False
        return self._top.trains or self._role_of(buffer.becomes) in _MODEL_STATE

    def of_the_data(self, buffers: list[Buffer]) -> list[Buffer]:
        """Return the temporaries whose size follows the program's data, and not its weights."""
        return [
            buffer
            for buffer in buffers
            if buffer.role in _PASSING
            and not (buffer.is_result or self._is_update(buffer))
            and self._role_of(buffer.widens) is not Role.WEIGHTS
        ]

    def widened_weights(self, buffers: list[Buffer]) -> list[Part]:
        """Return the copies of weights in a wider dtype, which only this evaluation needs."""
        copies = defaultdict(list)
        for buffer in buffers:
            is_passing = buffer.role in _PASSING and not self._is_update(buffer)
            if buffer.widens is not None and is_passing:
                copies[id(self._arrays[buffer.widens].live)].append(buffer)
        parts = (self._with_buffers(row, same, None) for row, same in copies.items())
        return [part for part in parts if part.role is Role.WEIGHTS]

    def has_a_batch(self, activations: list[Buffer], inputs: list[Buffer]) -> bool:
        """Whether the step's data has a first axis longer than 1, which the activations share."""
        shapes = [tuple(buffer.shape) for buffer in inputs] + [
            array.shape
            for place, (_, array, use) in enumerate(self._arrays)
            if use and not use.is_gradient and self._role_of(place) is Role.DATA
        ]
        least = _MOST_ACTIVATIONS * sum(buffer.bytes for buffer in activations)
        return any(
            sum(each.bytes for each in activations if each.shape and each.shape[0] % size == 0)
            >= least
            for size in {shape[0] for shape in shapes if shape and shape != _RANDOM_KEY} - {0, 1}
        )


def _kind(array: mx.array) -> tuple[tuple[int, ...], str]:
    return array.shape, dtype_name(array.dtype)


def _can_quantize(shape: tuple[int, ...]) -> bool:
    """Whether this is the shape of a matrix, or of a stack of them, that `nn.quantize` takes."""
    return len(shape) in (2, 3) and shape[-1] % GROUP_SIZE == 0 and shape[-2] >= _LEAST_ROWS
