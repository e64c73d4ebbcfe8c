"""Whether another thread may have made or be using a plain array.

MLX does not say which thread made an array, so a thread is judged by what its code can reach.
In doubt, it counts as using MLX.
"""

import _thread
import ctypes
import gc
import sys
import threading
import time
from collections.abc import Callable, Iterable
from itertools import islice
from types import FrameType, FunctionType, ModuleType
from typing import Any

from pyarray._cpython.frames import other_threads, package_of, stack, variables
from pyarray._cpython.locking import lock

from .walk import Walk, held_by, is_array, named_by

_HOUSEKEEPING = {"IPython", "ipykernel", "debugpy", "pydevd", "tqdm", "logging", "execnet"}
_MLX = {"mlx", "pyarray", "nanobind"}
# Any job or array can arrive through a queue or an event loop.
_INBOXES = {"queue", "_queue", "asyncio"}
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
        for part in gc.get_referents(obj)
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


_observers: set[int] = set()


def start_observer(function: Callable[[], None]) -> None:
    """Start a thread of our own that evaluates nothing, unseen by `threading` and by scopes."""
    started = _thread.allocate_lock()

    def observe() -> None:
        _observers.add(threading.get_ident())
        started.release()
        try:
            function()
        finally:
            _observers.discard(threading.get_ident())

    started.acquire()
    _thread.start_new_thread(observe, ())
    started.acquire()


def _others() -> dict[int, threading.Thread | None]:
    # On 3.14, Ctrl-C inside `threading.enumerate` can leave its lock held.
    known = threading._active.copy()  # type: ignore[attr-defined]
    return {i: known.get(i) for i in other_threads() if i not in _observers}


def using_mlx(idents: Iterable[int] | None = None) -> dict[str, list[FrameType]]:
    """The other threads that may use MLX, by name, with their frames."""
    others, tops = _others(), other_threads()
    found = {}
    for ident in others if idents is None else others.keys() & idents:
        thread, frames = others.get(ident), list(stack(tops.get(ident)))
        if thread is threading.main_thread() or _may_use_mlx(frames):
            found[thread.name if thread else str(ident)] = frames
    return found


def cpu_time(thread: threading.Thread | None) -> int | None:
    """A number that changes whenever the thread runs, or None if the system gives none."""
    if thread is None or thread.native_id is None:
        return None
    if sys.platform == "darwin":
        # PROC_PIDTHREADID64INFO fills a proc_threadinfo, which starts with user and system time.
        info, libc = (ctypes.c_uint64 * 14)(), ctypes.PyDLL(None)
        size = libc.proc_pidinfo(libc.getpid(), 15, ctypes.c_uint64(thread.native_id), info, 112)
        return info[0] + info[1] if size == 112 else None
    try:
        # Linux's clock for a thread id. `pthread_getcpuclockid` can crash on a finished thread.
        return time.clock_gettime_ns(~thread.native_id << 3 | 6)
    except (OSError, AttributeError):
        return None


class Watch:
    """Notices another thread that may use MLX running between `open()` and `close()`."""

    def __init__(self) -> None:
        self.started: str | None = None

    def open(self) -> None:
        with lock:
            if not isinstance(threading.getprofile(), _StartHook):
                threading.setprofile(_StartHook())
            _watches.add(self)
        self._before = {i: (thread, cpu_time(thread)) for i, thread in _others().items()}

    def intruder(self) -> str | None:
        """The name of one such thread."""
        ran, now = [], _others()
        for ident, (thread, before) in self._before.items():
            if ident not in now or now[ident] is not thread:
                return thread.name if thread else str(ident)
            if before is None or cpu_time(thread) != before:
                ran.append(ident)
        ran += now.keys() - self._before.keys()
        return self.started or next(iter(using_mlx(ran) if ran else ()), None)

    def close(self) -> None:
        with lock:
            _watches.discard(self)
            if not _watches and isinstance(hook := threading.getprofile(), _StartHook):
                threading.setprofile(hook.previous)


_watches: set[Watch] = set()


class _StartHook:
    """Judges a new thread at its first call, since it may be gone when a watch ends."""

    def __init__(self) -> None:
        self.previous: Any = threading.getprofile()

    def __call__(self, frame: FrameType, event: Any, arg: Any) -> None:
        if self.previous:
            self.previous(frame, event, arg)
        if event == "call" and package_of(frame) != "threading":
            sys.setprofile(self.previous)
            if _may_use_mlx([frame]):
                for watch in _watches.copy():
                    watch.started = threading.current_thread().name
