"""Reading stack frames without changing what they keep alive."""

import ctypes
import gc
import inspect
import os
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from operator import call
from types import FrameType
from typing import Any

from pyarray._base.notebook import cell_name

from .locking import Lock

_lock = Lock()


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """The frame and its callers, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def other_threads() -> dict[int, FrameType]:
    """The innermost frame of every other thread. Keeping this one's would make a cycle."""
    tops: dict[int, FrameType] = {}
    # On 3.11, a collection that starts inside `_current_frames` can deadlock the interpreter.
    pause = gc.isenabled()
    uninterrupted(
        map(call, [gc.disable] * pause),
        map(tops.update, map(call, [sys._current_frames])),
        map(call, [gc.enable] * pause),
    )
    del tops[threading.get_ident()]
    return tops


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def call_site() -> str:
    """The file and line of the code that called into pyarray."""
    for frame in stack(sys._getframe(1)):
        if package_of(frame) not in ("pyarray", "contextlib", "IPython", "decorator"):
            break
    file = frame.f_code.co_filename
    return f"{cell_name(file) or os.path.basename(file)}:{frame.f_lineno}"


def is_function(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def variables(frame: FrameType) -> dict[str, Any]:
    """A copy of the frame's variables."""
    with _lock:
        shared = frame.f_locals
        copy = dict(shared) if is_function(frame) or type(shared) is dict else {}
        # Before 3.13, `f_locals` is a second set of references that stays with the frame. Empty
        # it, unless a debugger or `locals()` has it too.
        if sys.version_info < (3, 13) and is_function(frame) and sys.getrefcount(shared) == 3:
            code = frame.f_code
            names = code.co_varnames + code.co_cellvars + code.co_freevars
            uninterrupted(
                map(shared.pop, names, repeat(None)),
                # A tracer would now write the empty dict back over the real variables. With
                # nothing left to copy, this call only cancels that.
                map(ctypes.pythonapi.PyFrame_LocalsToFast, [ctypes.py_object(frame)], [0]),
            )
    return copy


def uninterrupted(*steps: Iterable[object]) -> None:
    """Run lazy iterators over C functions to their end, with no Python code in between."""
    deque(chain(*steps), maxlen=0)
