"""Small things that depend on the interpreter."""

import builtins
import ctypes
import sys
from types import ModuleType

bytes_at = ctypes.string_at


def script_attributes(path: str) -> dict[str, object]:
    """Return the attributes that `__main__` gains when the interpreter runs a script."""
    if sys.version_info >= (3, 15):
        return {"__file__": path}
    return {"__file__": path, "__cached__": None}


def new_main_module() -> ModuleType:
    """Return a new `__main__` module, as the interpreter makes it."""
    main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    return main


def keep_as_last_error(error: BaseException) -> None:
    """Store the error in `sys`, as the interpreter does with one that nothing caught."""
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
    if sys.version_info >= (3, 12):
        sys.last_exc = error
