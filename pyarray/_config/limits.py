"""MLX's memory limit, which guards and batches lower for a while, in any order."""

import mlx.core as mx

from pyarray._cpython.locking import lock

_caps: dict[object, int] = {}
_lasting: list[int] = []


def lasting() -> int:
    """The limit when nothing lowers it."""
    return _lasting[0] if _caps else mx.get_memory_limit()


def set_lasting(limit: int) -> None:
    with lock:
        _lasting[:] = [limit]
        mx.set_memory_limit(min([limit, *_caps.values()]))


def cap(owner: object, limit: int | None) -> None:
    """Hold the limit at or below this, or with None stop."""
    with lock:
        _lasting[:] = [lasting()]
        if limit is None:
            _caps.pop(owner, None)
        else:
            _caps[owner] = limit
        set_lasting(_lasting[0])
