"""What there is to know of IPython without importing it."""

import functools
import re
import sys
from typing import Any

LAST_ERROR = ("last_exc", "last_value", "last_traceback")
"""The attributes of `sys` that hold the last traceback."""
_HISTORY = re.compile(r"_{1,3}|_\d+|_oh|Out")
_LOOP = re.compile(r"^[ \t]*(?:async )?for ([\w, ()\[\]*]{1,200}?) in\b", re.MULTILINE)


def shell() -> Any:
    """Return IPython's shell, if one is running."""
    module = sys.modules.get("IPython.core.interactiveshell")
    return getattr(getattr(module, "InteractiveShell", None), "_instance", None)


def is_history(name: object) -> bool:
    return type(name) is str and bool(_HISTORY.fullmatch(name))


def looped_names() -> set[str]:
    """The names that the `for` loops of the cells so far assign."""
    cells = shell().history_manager.input_hist_raw if shell() else []
    return set().union(*map(_looped_in, cells))


@functools.lru_cache(maxsize=4096)
def _looped_in(cell: str) -> list[str]:
    return re.findall(r"\w+", " ".join(_LOOP.findall(cell)))


def cell_name(filename: str) -> str | None:
    """Return a name such as `In[3]`, if this is the file name that IPython made up for a cell."""
    running = shell()
    label = running and running.compile.format_code_name(filename)
    return label[1] if label else None
