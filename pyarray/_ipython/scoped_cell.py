"""`%%scope`: which of a cell's arrays are its own to free."""

# mypy: allow-untyped-calls

import re
from typing import Any

from IPython.core.error import UsageError
from IPython.display import display

from pyarray._arrays import freed
from pyarray._base import notebook
from pyarray._lifetime.scope import Scope, scope
from pyarray._probe import probe
from pyarray._probe.probe import arrays_under, is_array

from .source import compiled


def run_in_scope(cell: str, names: list[str], include_untracked: bool) -> Any:
    run, space = compiled(cell), notebook.shell().user_ns
    older = _older_variables(cell)
    opened = scope("cell", include_untracked=include_untracked)
    try:
        with opened:
            try:
                value = opened.keep(run())
            except BaseException as error:
                _sort_out(opened, older, names, include_untracked, [error])
                raise
            if missing := set(names) - set(space):
                opened.keep(*space.values(), None)
                raise UsageError(f"The cell made no {min(missing)!r} to keep. Nothing was freed.")
            _sort_out(opened, older, names, include_untracked, [])
    finally:
        display(opened.result)
    return value


def _variables() -> dict[str, Any]:
    space = notebook.shell().user_ns.copy()
    return {name: value for name, value in space.items() if not notebook.is_history(name)}


def _older_variables(cell: str) -> dict[str, int]:
    """Return the id of each variable's value, less those that an earlier run of the cell freed."""
    mentioned = set(re.findall(r"\w+", cell))
    return {
        name: id(value)
        for name, value in _variables().items()
        if not (name in mentioned and _is_spent(value))
    }


def _is_spent(value: object) -> bool:
    arrays = arrays_under([value])
    return bool(arrays) and all(map(freed.is_freed, arrays))


def _sort_out(
    opened: Scope, older: dict[str, int], names: list[str], even_stored: bool, errors: list[object]
) -> None:
    """Keep what the older variables and the names reach, and track what only new ones do.

    With `even_stored`, an array that the cell put into an older object is not kept.
    """
    new = errors.copy()
    for name, value in _variables().items():
        if name in names:
            opened.keep(value)
        elif name not in older:
            new.append(value)
        # An id can be reused, so an array may be a new one whatever its id.
        elif not even_stored or id(value) != older[name] or is_array(value):
            opened.keep(value)
    plain = set(map(id, opened._untracked()))
    for array in arrays_under(new):
        if id(array) in plain:
            probe.adopt(array, False)
