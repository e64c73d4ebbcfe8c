"""Letting go of the arrays that only IPython's history or its last traceback holds.

Only references are dropped, never a buffer, so whatever else holds an array finds it whole.
"""

import sys
import weakref
from typing import Any

import mlx.core as mx

from pyarray._base import notebook
from pyarray._base.paths import Via, spelled
from pyarray._cpython import collector
from pyarray._holders.walk import Walk
from pyarray._inspection.sampler import Sampler
from pyarray._lifetime import pins
from pyarray._lifetime.result import SweepResult, Swept, level, records
from pyarray._probe.probe import arrays_under

_PINNED = "it is pinned, or stored together with an array that is"
_HELD = "something else refers to it too; %arrays names that"

Slot = tuple[dict[Any, Any], Any, Any]
"""A namespace, a key, and what to leave in it: `_GONE` for nothing."""
_GONE = object()


def release(shell: Any) -> SweepResult:
    before = level()
    strays = _strays()
    pinned = set(map(id, arrays_under(pins.roots())))
    spared = _drop(shell, set(strays), pinned)
    collector.collect()  # A traceback and its frames form a cycle.
    return SweepResult(
        tuple(record for ref, record in strays.values() if ref() is None),
        tuple(
            record._replace(reason=_PINNED if key in spared else _HELD)
            for key, (ref, record) in strays.items()
            if ref() is not None
        ),
        max(0, before.active - mx.get_active_memory()),
        in_flight=before.in_flight,
    )


def _strays() -> dict[int, tuple[weakref.ref[mx.array], Swept]]:
    """Return the arrays that none of the user's variables reaches, by id."""
    _, _, (arrays, _), paths, *_ = Sampler().take(with_rows=False)
    return {
        id(array): (weakref.ref(array), record._replace(name=spelled(path)))
        for array, record, path in zip(arrays, records(arrays), paths, strict=True)
        if path[0].via in (Via.HISTORY, Via.EXCEPTION) or path[0].name == "get_ipython()"
    }


def _slots(shell: Any) -> list[Slot]:
    outputs = shell.history_manager.output_hist
    slots: list[Slot] = [(outputs, key, _GONE) for key in outputs]
    for space in (shell.user_ns, shell.user_ns_hidden, vars(shell.displayhook)):
        names = [name for name in space if notebook.is_history(name) and space[name] is not outputs]
        slots += [(space, name, _GONE if name.strip("_") else "") for name in names]
    slots += [(vars(sys), name, _GONE) for name in notebook.LAST_ERROR if hasattr(sys, name)]
    slots.append((vars(shell.InteractiveTB), "tb", None))
    if last := shell.last_execution_result:
        slots += [(vars(last), name, None) for name in ("result", "error_in_exec")]
    return slots


def _drop(shell: Any, strays: set[int], pinned: set[int]) -> set[int]:
    """Empty each slot that holds one of the `strays`. Return those that a pin kept."""
    spared, slots = set[int](), _slots(shell)
    reach: dict[int, set[int]] = {}
    values = [space.get(key) for space, key, _ in slots]
    for (space, key, blank), value in zip(slots, values, strict=True):
        if id(value) not in reach:
            walk = Walk()
            walk.parents.update({id(shell): None, id(shell.history_manager.output_hist): None})
            reach[id(value)] = strays.intersection(map(id, walk.visit([value])))
        if (held := reach[id(value)]) & pinned:
            spared |= held
        elif held and blank is _GONE:
            del space[key]
        elif held:
            space[key] = blank
    if not hasattr(sys, "last_value"):
        vars(sys).pop("last_type", None)
    return spared
