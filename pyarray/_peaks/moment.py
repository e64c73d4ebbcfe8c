"""The highest moment of a modelled evaluation, with its buffers named."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import mlx.core as mx

from pyarray._base.paths import general
from pyarray._holders.namer import paths_to_modules
from pyarray._inspection.sites import site_of_stack
from pyarray._model.interface import Graph, Lag, Largest, Model, Plan
from pyarray._probe import probe
from pyarray._records.peak import NEGLIGIBLE, Cut, Temporary, TooLarge

# Finding a buffer's line takes 10 us, so of a million only the largest get one.
_MOST_NAMED = 5000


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

    @property
    def is_result(self) -> bool:
        return self.wait < 0


class Moment(NamedTuple):
    rise: int
    resident_bytes: int
    inputs: list[Buffer]
    """The inputs that only the graph held, and had not let go of yet."""
    made: list[Buffer]
    unknown: list[str]
    on_metal: bool
    has_checkpoints: bool
    has_placeholder: bool
    largest: Largest | None = None


NOTHING = Moment(0, 0, [], [], [], on_metal=False, has_checkpoints=False, has_placeholder=False)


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


def highest_within(model: Model, graph: Graph, room: int, most: int) -> Moment:
    """Return the highest moment that agrees with MLX's counter, which leaves `most` for the graph.

    MLX can run less far ahead than is modelled, so this tries less and less headroom.
    """
    for headroom in (room, min(room, most), min(room, most) // 2, 0):
        top = highest(model, graph, headroom)
        if sum(buffer.bytes for buffer in top.inputs + top.made) <= most * (1 + NEGLIGIBLE):
            break
    return top


def _moment(fields: dict[str, Any]) -> Moment:
    buffers: dict[str, Any] = {
        key: [Buffer(**buffer) for buffer in fields[key]] for key in ("inputs", "made")
    }
    return Moment(**fields | buffers)


def _site(stack: probe.Stack | None) -> str | None:
    return site_of_stack(stack).text


def temporaries(buffers: Iterable[Buffer]) -> list[Temporary]:
    """Return the buffers as rows, largest first. The same buffer in each layer is one row."""
    ordered = sorted(buffers, key=lambda buffer: -buffer.bytes)
    stacks = [buffer.stack if i < _MOST_NAMED else None for i, buffer in enumerate(ordered)]
    modules = paths_to_modules({stack.module for stack in stacks if stack} - {0})
    site = functools.cache(_site)
    groups = defaultdict(list)
    for buffer, stack in zip(ordered, stacks, strict=True):
        path = modules.get(stack.module, ()) if stack else ()
        operation = _label(buffer.operation, buffer.is_workspace)
        key = operation, tuple(buffer.shape), buffer.dtype, site(stack), general(path)
        groups[key].append((buffer.bytes, path))
    rows = []
    for (operation, shape, dtype, line, module), members in groups.items():
        sizes, paths = zip(*members, strict=True)
        path = paths[0] if len(set(paths)) == 1 else module
        rows.append(Temporary(operation, shape, dtype, line, path, len(sizes), sum(sizes)))
    return sorted(rows, key=lambda row: -row.bytes)


def cuts(model: Model, graph: Graph, plan: Plan) -> list[Cut]:
    alike = defaultdict(list)
    for saving in model.savings(graph, plan["steps"]):
        how = tuple(saving.pop("axes")), saving.pop("pieces"), saving["is_sliced"]
        alike[how].append(Buffer(**saving))
    return [
        Cut(r.operation, r.shape, r.dtype, r.site, r._path, r.arrays, r.bytes, axes, pieces, sliced)
        for (axes, pieces, sliced), buffers in alike.items()
        for r in temporaries(buffers)
    ]


def by_site(buffers: Iterable[Buffer]) -> dict[str | None, list[int]]:
    """The sizes of the buffers that each line made."""
    sizes = defaultdict(list)
    for i, buffer in enumerate(sorted(buffers, key=lambda buffer: -buffer.bytes)):
        sizes[_site(buffer.stack if i < _MOST_NAMED else None)].append(buffer.bytes)
    return sizes
