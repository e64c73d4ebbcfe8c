"""Reading the call stack."""

import dis
import functools
import os
import sys
from collections.abc import Iterator
from types import CodeType, FrameType

from pyarray._base.notebook import cell_name


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """The frame and its callers, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def call_site() -> str:
    """The file and line of the code that called into pyarray."""
    for frame in stack(sys._getframe(1)):
        if package_of(frame) not in ("pyarray", "contextlib", "IPython", "decorator"):
            break
    file = frame.f_code.co_filename
    return f"{cell_name(file) or os.path.basename(file)}:{frame.f_lineno}"


@functools.lru_cache(maxsize=1024)
def loop_variables(code: CodeType) -> frozenset[str]:
    """Return the names that the code's `for` loops assign."""
    names, assigning = set[str](), False
    for instruction in dis.get_instructions(code):
        operation, argument = instruction.opname, instruction.argval
        if assigning and operation.startswith("STORE_"):
            # From Python 3.13 on, one instruction can do two things.
            both = argument if isinstance(argument, tuple) else (argument,)
            names.update(both[: operation.count("STORE_")])
            assigning = "LOAD_" not in operation
        elif not operation.startswith(("UNPACK_", "EXTENDED_ARG")):
            assigning = operation == "FOR_ITER"
    return frozenset(names)
