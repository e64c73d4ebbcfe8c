"""Whether another thread may be using MLX.

The probe sees only what happens while it is armed, so for older arrays and calls a thread is
judged by what its code can reach. In doubt, it counts as using MLX.
"""

import sys
import threading
from collections.abc import Collection, Iterable
from itertools import islice
from types import FrameType, FunctionType, ModuleType
from typing import Any

from pyarray._cpython import observers
from pyarray._cpython.collector import referents
from pyarray._cpython.frames import package_of, stack
from pyarray._probe.probe import held_by, is_array, other_threads, variables

from .walk import Walk, named_by

_HOUSEKEEPING = {"IPython", "ipykernel", "debugpy", "pydevd", "tqdm", "logging", "execnet"}
_MLX = {"mlx", "pyarray", "nanobind"}
# Any job or array can arrive through a queue or an event loop.
_INBOXES = {"queue", "_queue", "asyncio"}
_WAITING_MODULES = ("threading", "queue", "selectors", "concurrent.futures.thread")
_MAX_OBJECTS = 2000


def _package(obj: Any) -> str:
    if issubclass(type(obj), ModuleType):
        return str(vars(ModuleType)["__dict__"].__get__(obj).get("__name__")).partition(".")[0]
    if type(obj) is FunctionType:
        return str(obj.__module__).partition(".")[0]
    cls = obj if issubclass(type(obj), type) else type(obj)
    try:
        return str(vars(type)["__module__"].__get__(cls)).partition(".")[0]
    except AttributeError:
        return ""


def _can_call(obj: Any) -> list[Any]:
    cls = type(obj)
    if not issubclass(cls, (FunctionType, type, ModuleType)):
        # A thread refers to the interpreter's streams and hooks, which reach everything.
        if issubclass(cls, threading.Thread):
            return [cls, *(v for k, v in vars(obj).items() if not k.startswith("_"))]
        return held_by(obj)
    if _package(obj) in sys.stdlib_module_names or _package(obj) == "numpy":
        return []
    if cls is FunctionType:
        return held_by(obj) + named_by(obj.__code__, obj.__globals__)
    return [
        value
        for part in referents(obj)
        for value in (list(part.values()) if type(part) is dict else [part])
    ]


def _may_use_mlx(frames: Iterable[FrameType]) -> bool:
    frames = [frame for frame in frames if package_of(frame) != "threading"]
    if frames and package_of(frames[-1]) in _HOUSEKEEPING:
        return False
    roots: list[Any] = []
    for frame in frames:
        roots += variables(frame).values()
        if package_of(frame) not in sys.stdlib_module_names:
            roots += named_by(frame.f_code, frame.f_globals)
    reached = list(islice(Walk(_can_call).visit(roots), _MAX_OBJECTS))
    packages = set(map(_package, reached))
    return (
        len(reached) == _MAX_OBJECTS
        or any(map(is_array, reached))
        or bool(packages & (_MLX | _INBOXES))
    )


def _others() -> dict[int, threading.Thread | None]:
    # On 3.14, Ctrl-C inside `threading.enumerate` can leave its lock held.
    known = threading._active.copy()  # type: ignore[attr-defined]
    return {i: known.get(i) for i in other_threads() if i not in observers.running}


def using_mlx(idents: Iterable[int] | None = None) -> dict[str, list[FrameType]]:
    """The other threads that may use MLX, by name, with their frames."""
    others, tops = _others(), other_threads()
    found = {}
    for ident in others if idents is None else others.keys() & idents:
        thread, frames = others.get(ident), list(stack(tops.get(ident)))
        if thread is threading.main_thread() or _may_use_mlx(frames):
            found[thread.name if thread else str(ident)] = frames
    return found


def _is_waiting(top: FrameType) -> bool:
    return top.f_globals.get("__name__") in _WAITING_MODULES and top.f_code.co_name != "run"


def any_busy(idents: Collection[int] | None = None) -> bool:
    """Whether another thread may use MLX and is not known to be waiting. `idents` limits which."""
    tops = other_threads()
    busy = [
        i for i, top in tops.items() if (idents is None or i in idents) and not _is_waiting(top)
    ]
    return bool(busy and using_mlx(busy))
