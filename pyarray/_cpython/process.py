"""Processes, and this one's memory outside MLX's buffers."""

import os
import sys

import mlx.core as mx

from pyarray._probe import probe


def exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def host_bytes() -> int:
    """What C and C++ code has allocated, less array buffers. Graphs and traces live there.

    Unlike the resident size, this moves even while the allocator has freed space to reuse.
    """
    on_gpu = mx.metal.is_available() or mx.cuda.is_available()
    buffers = 0 if on_gpu else mx.get_active_memory() + mx.get_cache_memory()
    return max(0, probe.malloc_bytes() - buffers)


def host_bytes_or_more() -> int:
    """Return `host_bytes` or a higher figure, quickly.

    For the exact figure, macOS may lock and walk its whole heap.
    """
    if sys.platform != "darwin":
        return host_bytes()
    return probe.process_bytes() - mx.get_active_memory() - mx.get_cache_memory()
