"""The memory that this machine's device has."""

import functools
import os
from contextlib import suppress
from pathlib import Path

import mlx.core as mx

_METAL_BUFFERS = 499_000


def has_gpu() -> bool:
    return mx.device_count(mx.gpu) > 0


def chosen(execution_mode: str) -> mx.Device:
    if execution_mode == "auto":
        return mx.default_device()
    return mx.Device(mx.gpu if execution_mode != "prefer_cpu" and has_gpu() else mx.cpu)


def named(device: mx.Device) -> str:
    return f"{device.type.name}, {mx.device_info(device).get('device_name', 'unnamed')}"


def cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def memory(device: mx.Device) -> int:
    """Return Metal's recommended working set, CUDA's total, or RAM within any container limit."""
    info = mx.device_info(device) if device.type == mx.gpu else {}
    if size := info.get("max_recommended_working_set_size") or info.get("total_memory"):
        return int(size)
    return _ram()


@functools.cache
def _ram() -> int:
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *container_limits()])


def container_limits(root: Path = Path("/")) -> list[int]:
    """The memory limits of this process's control group and of those above it."""
    limits, lines = [], []
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for _, controllers, group in (line.split(":", 2) for line in lines):
        mount, file = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        folder = Path(group.lstrip("/"))
        for above in (folder, *folder.parents) if mount in controllers.split(",") else ():
            with suppress(OSError, ValueError):  # No limit is written as "max".
                limits.append(int((root / "sys/fs/cgroup" / mount / above / file).read_text()))
    return limits


def buffer_cap() -> int:
    """Return how many buffers Metal allows, or with no Metal how many it commonly would."""
    info = mx.device_info(mx.gpu) if has_gpu() else {}
    return int(info.get("resource_limit", _METAL_BUFFERS))
