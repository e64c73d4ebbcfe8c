"""MLX's memory limit, which guards and batches lower for a while, in any order."""

import mlx.core as mx

from pyarray._cpython.locking import lock

_caps: dict[object, int] = {}
_lasting = _applied = 0


def lasting() -> int:
    """Return MLX's memory limit as it is when pyarray does not lower it.

    A limit that pyarray did not set is taken to be the program's own.
    """
    now = mx.get_memory_limit()
    return _lasting if _caps and now == _applied else now


def set_lasting(limit: int) -> None:
    global _lasting, _applied
    with lock:
        _lasting, _applied = limit, min([limit, *_caps.values()])
        mx.set_memory_limit(_applied)


def cap(owner: object, limit: int | None) -> None:
    """Hold MLX's memory limit at or below this size, or with None stop doing so."""
    with lock:
        set_lasting(lasting())
        if limit is None:
            _caps.pop(owner, None)
        else:
            _caps[owner] = limit
        set_lasting(_lasting)
