"""The process's own memory. Each figure is 0 where the system does not give it."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import mlx.core as mx


def exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def resident_bytes() -> int:
    if sys.platform == "darwin":
        # PROC_PIDTASKINFO fills a proc_taskinfo, whose second field is the resident size.
        info = (ctypes.c_uint64 * 12)()
        ctypes.PyDLL(None).proc_pidinfo(os.getpid(), 4, ctypes.c_uint64(0), info, 96)
        return int(info[1])
    try:
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0


@functools.cache
def _malloc_bytes() -> Callable[[], int]:
    # Each returns a struct of sizes. These are the fields that count bytes in use.
    name, length, used = (
        ("mstats", 5, [2]) if sys.platform == "darwin" else ("mallinfo2", 10, [4, 7])
    )

    class Statistics(ctypes.Structure):
        _fields_ = (("sizes", ctypes.c_size_t * length),)

    read: Any = getattr(ctypes.PyDLL(None), name, None)
    if read is None:
        return int
    read.restype = Statistics
    return lambda: sum(map(read().sizes.__getitem__, used))


def host_bytes() -> int:
    """What C and C++ code has allocated, less array buffers. Graphs and traces live there.

    Unlike the resident size, this moves even while the allocator has freed space to reuse.
    """
    on_gpu = mx.metal.is_available() or mx.cuda.is_available()
    buffers = 0 if on_gpu else mx.get_active_memory() + mx.get_cache_memory()
    return max(0, _malloc_bytes()() - buffers)
