"""Small things that depend on the interpreter."""

import builtins
import ctypes
import sys
from types import ModuleType

bytes_at = ctypes.string_at
references_to = sys.getrefcount


def script_attributes(path: str) -> dict[str, object]:
    """What `__main__` gains when the interpreter runs a script."""
    if sys.version_info >= (3, 15):
        return {"__file__": path}
    return {"__file__": path, "__cached__": None}


def new_main_module() -> ModuleType:
    """`__main__` as the interpreter makes it."""
    main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    return main
