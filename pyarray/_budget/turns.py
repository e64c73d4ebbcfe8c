"""Evaluations on several threads that each fit a budget, and do not fit it together."""

import os
import threading

import mlx.core as mx

from pyarray._config import limits

_rises: dict[int, int] = {}
"""What each thread's running evaluation was admitted with."""
_changed = threading.Condition()


def begin_beside_others(rise: int, budget: int) -> bool:
    """Wait until it fits. False if it does not fit even when the others have ended."""
    with _changed:
        while mx.get_active_memory() + sum(_rises.values()) + rise > budget:
            if not _rises:
                return False
            _changed.wait()
        _rises[threading.get_ident()] = rise
    return True


def begin_alone(rise: int) -> None:
    with _changed:
        _changed.wait_for(lambda: not _rises)
        _rises[threading.get_ident()] = rise


def hold_back() -> None:
    """For this turn. Over its limit, MLX waits for its work instead of allocating ahead of it."""
    limits.cap((__name__, threading.get_ident()), 0)


def end() -> None:
    if threading.get_ident() in _rises:
        limits.cap((__name__, threading.get_ident()), None)
        with _changed:
            del _rises[threading.get_ident()]
            _changed.notify_all()


def _forget_other_threads() -> None:
    global _changed
    _changed = threading.Condition()
    _rises.clear()


os.register_at_fork(after_in_child=_forget_other_threads)
