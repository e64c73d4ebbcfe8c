"""The highest moment of a modelled evaluation, with its buffers named."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import mlx.core as mx

from pyarray._base.paths import general
from pyarray._holders.namer import paths_to
from pyarray._inspection.sites import site_of_stack
from pyarray._model.interface import Graph, Lag, Largest, Model, Plan
from pyarray._probe import probe
from pyarray._records.peak import NEGLIGIBLE, Cut, Role, Temporary, TooLarge

# Finding a buffer's line takes 10 us, so of a million only the largest get one.
_MOST_NAMED = 5000
_FILE_READS = "Load", "Read", "ReadRows"


class Buffer(NamedTuple):
    bytes: int
    operation: str
    shape: list[int]
    dtype: str
    stack: probe.Stack | None
    wait: int = 0
    """How many operations run between the buffer's making and its last use, or -1 for a result."""
    is_workspace: bool = False
    is_sliced: bool = False
    """Whether at most half of the buffer leads to any result."""
    is_activation: bool = False
    """Whether the forward pass made the buffer, and the backward pass reads it."""
    is_loaded: bool = False
    """Whether the buffer is an input that `mx.load` made."""
    readers: int = 0
    """How many operations read the buffer, if it is an input."""
    owner: int | None = None
    """The array that has the buffer afterwards, by its place in `Moment.arrays`."""
    becomes: int | None = None
    """The nearest result that is a new state of this data: updated, converted or extended."""
    widens: int | None = None
    """The array that the buffer is a copy of, in a wider dtype."""
    role: Role = Role.TEMPORARY

    @property
    def is_result(self) -> bool:
        return self.wait < 0


class Use(NamedTuple):
    """What an evaluation does with an array. The last three fields mean what a buffer's do."""

    operation: str
    """The operation that computes the array, or "" if the array is an input."""
    first_sibling: int
    """A number that the results of one operation share."""
    is_gradient: bool
    is_attended: bool
    """Whether attention reads the array as its keys or its values."""
    is_factor: bool
    """Whether a product has the array on its right, as it has a layer's weight."""
    growing_axis: int | None
    """The axis along which the array is extended, or written to in part."""
    is_loaded: bool
    readers: int
    becomes: int | None


class Moment(NamedTuple):
    rise: int
    resident_bytes: int
    inputs: list[Buffer]
    """The inputs that only the graph held, and had not let go of yet."""
    made: list[Buffer]
    arrays: list[Use | None]
    """For each array that was asked about. It is None for one that is not in the graph."""
    unknown: list[str]
    on_metal: bool
    has_checkpoints: bool
    has_placeholder: bool
    trains: bool
    """Whether the graph has a backward pass."""
    largest: Largest | None = None


def nothing(arrays: int) -> Moment:
    """Return the moment of a call that has no graph, as asked about so many arrays."""
    return Moment(0, 0, [], [], [None] * arrays, [], False, False, False, False)


def headroom() -> int:
    return min(mx.get_memory_limit(), 1 << 62) - mx.get_active_memory()


def highest(model: Model, graph: Graph, room: int, lag: Lag = "usual") -> Moment:
    return _moment(model.explain(graph, headroom=room, lag=lag))


def buffer_limit() -> int | None:
    """Return the size of the largest buffer that Metal allows, however much memory is free."""
    facts = mx.device_info(mx.gpu) if mx.metal.is_available() else {}
    return int(facts.get("max_buffer_length", 0)) or None


def too_large(buffer: Largest | None) -> TooLarge | None:
    if not buffer or not (limit := buffer_limit()) or buffer["bytes"] <= limit:
        return None
    operation = _label(buffer["operation"], buffer["is_workspace"])
    return TooLarge(operation, tuple(buffer["shape"]), buffer["dtype"], buffer["bytes"], limit)


def _label(operation: str, is_workspace: bool) -> str:
    return f"{operation} workspace" if is_workspace else operation


def highest_within(
    model: Model, graph: Graph, arrays: list[mx.array], room: int, most: int
) -> Moment:
    """Return the highest moment that agrees with MLX's counter, which leaves `most` for the graph.

    MLX can run less far ahead than is modelled, so this tries less and less headroom.
    """
    for headroom in (room, min(room, most), min(room, most) // 2, 0):
        top = _moment(model.explain(graph, arrays, headroom=headroom))
        if sum(buffer.bytes for buffer in top.inputs + top.made) <= most * (1 + NEGLIGIBLE):
            break
    return top


def _moment(fields: dict[str, Any]) -> Moment:
    lists: dict[str, Any] = {
        "inputs": [Buffer(**buffer, role=Role.DATA) for buffer in fields["inputs"]],
        "made": [Buffer(**buffer, role=_role_in_graph(buffer)) for buffer in fields["made"]],
        "arrays": [use and Use(**use) for use in fields["arrays"]],
    }
    return Moment(**fields | lists)


def _role_in_graph(buffer: dict[str, Any]) -> Role:
    """Return a new buffer's role as far as the graph tells. `roles.py` adds what holders tell."""
    if buffer["operation"] in _FILE_READS:
        return Role.LOADING
    return Role.ACTIVATIONS if buffer["is_activation"] else Role.TEMPORARY


def _site(stack: probe.Stack | None) -> str | None:
    return site_of_stack(stack).text


def temporaries(buffers: Iterable[Buffer]) -> list[Temporary]:
    """Return the buffers as rows, largest first. The same buffer in each layer is one row."""
    ordered = sorted(buffers, key=lambda buffer: -buffer.bytes)
    stacks = [buffer.stack if i < _MOST_NAMED else None for i, buffer in enumerate(ordered)]
    # Another kind of object may have a module's address by now.
    modules = paths_to({stack.module for stack in stacks if stack} - {0}, dict)
    site = functools.cache(_site)
    groups = defaultdict(list)
    for buffer, stack in zip(ordered, stacks, strict=True):
        path = modules.get(stack.module, ()) if stack else ()
        operation = _label(buffer.operation, buffer.is_workspace)
        key = operation, tuple(buffer.shape), buffer.dtype, site(stack), general(path)
        groups[*key, buffer.role].append((buffer.bytes, path))
    rows = []
    for (operation, shape, dtype, line, module, role), members in groups.items():
        sizes, paths = zip(*members, strict=True)
        path = paths[0] if len(set(paths)) == 1 else module
        rows.append(
            Temporary(operation, shape, dtype, line, path, len(sizes), sum(sizes), role=role)
        )
    return sorted(rows, key=lambda row: -row.bytes)


def cuts(model: Model, graph: Graph, plan: Plan) -> list[Cut]:
    alike = defaultdict(list)
    for saving in model.savings(graph, plan["steps"]):
        how = tuple(saving.pop("axes")), saving.pop("pieces"), saving["is_sliced"]
        alike[how].append(Buffer(**saving))
    return [
        Cut(r.operation, r.shape, r.dtype, r.site, r._path, r.arrays, r.bytes, *how, role=r.role)
        for how, buffers in alike.items()
        for r in temporaries(buffers)
    ]


def by_site(buffers: Iterable[Buffer]) -> dict[str | None, list[Buffer]]:
    """Return the buffers that each line made, those of the line with the largest first."""
    found, site = defaultdict(list), functools.cache(_site)
    for i, buffer in enumerate(sorted(buffers, key=lambda buffer: -buffer.bytes)):
        found[site(buffer.stack if i < _MOST_NAMED else None)].append(buffer)
    return found
