"""Writing the `mx.eval` call that fixes a pending graph. `mx.eval` sees only into trees."""

from collections.abc import Iterable
from typing import NamedTuple

from pyarray._base.paths import ANY_ITEM, Step, StepKind, Via
from pyarray._records.sample import Row
from pyarray._records.sums import tree

from .holder_series import HolderSeries

_MOST_ARGUMENTS = 4
_ITEMS = ("x", "y", "z")
# A person can type these steps.
_IN_PYTHON = StepKind.ATTRIBUTE, StepKind.ITEM


class _Access(NamedTuple):
    """The way from a variable to a tree that `mx.eval` sees through."""

    variable: str
    steps: list[tuple[Step, Via]]
    is_named: bool
    """False if `variable` only describes the holder."""


def evaluate(holders: Iterable[HolderSeries]) -> str:
    """Return the fix for a pending graph, such as `mx.eval(model, [x.keys for x in caches])`."""
    accesses: list[_Access] = []
    for holder in holders:
        pending = ([row for row in now if row.pending] for now in reversed(holder.rows))
        accesses += map(_access, next(filter(None, pending), []))
    arguments = list(dict.fromkeys(map(_expression, accesses)))
    call = f"mx.eval({', '.join(map(str, arguments))})"
    if None in arguments or not 0 < len(arguments) <= _MOST_ARGUMENTS:
        call = f"pa.compact({', '.join(dict.fromkeys(each.variable for each in accesses))})"
    return f"evaluate it each step: {call}"


def _access(row: Row) -> _Access:
    """Return the way to the row's outermost tree, from the last variable before it."""
    steps = list(zip(tree(row), row.via, strict=False))
    start = max((i for i, (step, _) in enumerate(steps) if step.function), default=0)
    first = steps[start][0]
    is_named = first.kind in (StepKind.VARIABLE, StepKind.NAME)
    return _Access(first.name if is_named else first.text, steps[start + 1 :], is_named)


def _expression(access: _Access) -> str | None:
    """Return Python code for the tree, or None if there is no simple way to write it."""
    expression, loops = access.variable, list[str]()
    for step, via in access.steps:
        if step == ANY_ITEM and len(loops) < len(_ITEMS):
            source = f"{expression}.values()" if via is Via.DICT else expression
            expression = _ITEMS[len(loops)]
            loops.append(f"for {expression} in {source}")
        elif step.kind in _IN_PYTHON and not step.stands_for_many:
            expression += step.text
        else:
            return None
    if not access.is_named:
        return None
    return f"[{expression} {' '.join(loops)}]" if loops else expression
