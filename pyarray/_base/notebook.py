"""What there is to know of IPython without importing it."""

import re
import sys
from typing import Any

LAST_ERROR = ("last_exc", "last_value", "last_traceback")
"""The attributes of `sys` that hold the last traceback."""
_HISTORY = re.compile(r"_{1,3}|_\d+|_oh|Out")


def shell() -> Any:
    """IPython's shell, if one is running."""
    module = sys.modules.get("IPython.core.interactiveshell")
    return getattr(getattr(module, "InteractiveShell", None), "_instance", None)


def is_history(name: object) -> bool:
    return type(name) is str and bool(_HISTORY.fullmatch(name))


def cell_name(filename: str) -> str | None:
    """Such as `In[3]`, if this is the file name that IPython made up for a cell."""
    running = shell()
    label = running and running.compile.format_code_name(filename)
    return label[1] if label else None
