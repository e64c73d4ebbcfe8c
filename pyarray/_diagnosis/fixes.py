"""The call that evaluates what is pending under a holder. `mx.eval` ignores what is no tree."""

from collections.abc import Iterable

from pyarray._records.sample import Row
from pyarray._records.sums import tree

from .holder_series import HolderSeries

_MOST_ARGUMENTS = 4
_ITEMS = ("x", "y", "z")
_VARIABLE = " -> "


def evaluate(holders: Iterable[HolderSeries]) -> str:
    """With a call such as `mx.eval(model, [x.keys for x in caches])`."""
    paths: list[list[tuple[str, str]]] = []
    for holder in holders:
        pending = ([row for row in now if row.pending] for now in reversed(holder.rows))
        paths += map(_from_variable, next(filter(None, pending), []))
    arguments = list(dict.fromkeys(map(_expression, paths)))
    call = f"mx.eval({', '.join(map(str, arguments))})"
    if None in arguments or not 0 < len(arguments) <= _MOST_ARGUMENTS:
        call = f"pa.compact({', '.join(dict.fromkeys(path[0][0] for path in paths))})"
    return f"evaluate it each step: {call}"


def _from_variable(row: Row) -> list[tuple[str, str]]:
    """Each step's text and kind, from the last variable on the way to the outermost tree."""
    steps = list(zip(tree(row), row.via, strict=False))
    start = max((i for i, (text, _) in enumerate(steps) if f"(){_VARIABLE}" in text), default=0)
    return [(steps[start][0].rpartition(_VARIABLE)[2], ""), *steps[start + 1 :]]


def _expression(steps: list[tuple[str, str]]) -> str | None:
    """One that `mx.eval` sees through, or None if there is no simple one."""
    expression, loops = "", list[str]()
    for text, via in steps:
        if text == "[*]" and len(loops) < len(_ITEMS):
            source = f"{expression}.values()" if via == "dict" else expression
            expression = _ITEMS[len(loops)]
            loops.append(f"for {expression} in {source}")
        elif any(sign in text for sign in ("*", "...", "<", _VARIABLE)):
            return None
        else:
            expression += text
    return f"[{expression} {' '.join(loops)}]" if loops else expression
