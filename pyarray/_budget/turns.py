"""Evaluations on several threads that each fit a budget, and do not fit it together."""

import threading

import mlx.core as mx

from pyarray._config import limits


class Turns:
    """The rise that each thread's running evaluation was admitted with."""

    def __init__(self) -> None:
        self._rises: dict[int, int] = {}
        self._changed = threading.Condition()

    def begin_beside_others(self, rise: int, budget: int) -> bool:
        """Wait until it fits. False if it does not fit even when the others have ended."""
        with self._changed:
            while mx.get_active_memory() + sum(self._rises.values()) + rise > budget:
                if not self._rises:
                    return False
                self._changed.wait()
            self._rises[threading.get_ident()] = rise
        return True

    def begin_alone(self, rise: int) -> None:
        """Over its limit, MLX waits for its work instead of allocating ahead of it."""
        with self._changed:
            self._changed.wait_for(lambda: not self._rises)
            self._rises[threading.get_ident()] = rise
        limits.cap((self, threading.get_ident()), 0)

    def end(self) -> None:
        if threading.get_ident() in self._rises:
            limits.cap((self, threading.get_ident()), None)
            with self._changed:
                del self._rises[threading.get_ident()]
                self._changed.notify_all()
