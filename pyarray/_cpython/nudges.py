"""Asking the main thread, from another, to run a check between two of its own instructions."""

import _thread
import ctypes
import signal
import threading
from collections.abc import Callable
from types import FrameType

from .locking import lock

_SIGNAL = signal.SIGURG  # Ignored by default, so a late one does no harm.

Listener = Callable[[FrameType | None], None]
_listeners: list[Listener] = []


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def listen(listener: Listener) -> None:
    with lock:
        _listeners.append(listener)
        if on_main_thread() and signal.getsignal(_SIGNAL) == signal.SIG_DFL:
            signal.signal(_SIGNAL, _nudged)


def stop(listener: Listener) -> None:
    with lock:
        if listener in _listeners:
            _listeners.remove(listener)
        if not _listeners and on_main_thread() and is_heard():
            signal.signal(_SIGNAL, signal.SIG_DFL)


def is_heard() -> bool:
    """False if the program has its own handler, or if no listener began on the main thread."""
    return signal.getsignal(_SIGNAL) is _nudged


def nudge(*, wake: bool = False) -> None:
    """With `wake`, also when the main thread is asleep or waiting for a lock."""
    with lock:
        if is_heard() and wake:
            signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)
        elif is_heard():
            _thread.interrupt_main(_SIGNAL)


def _nudged(signum: int, frame: FrameType | None) -> None:
    for listener in _listeners.copy():
        listener(frame)


def raise_in(thread: threading.Thread, error: type) -> None:
    ident = ctypes.c_ulong(thread.ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(error))
