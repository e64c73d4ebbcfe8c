"""Making a final report when SIGTERM or `os._exit` ends the process, with no clean-up.

The program still sees SIGTERM's default handler. If it sets the default again, it gets ours.
"""

import functools
import importlib
import os
import signal
from collections.abc import Callable
from typing import Any, NoReturn

from pyarray._probe.extension import compiled

_signal: Any = importlib.import_module("_signal")  # `signal` looks up its functions at each call.
_set_handler, _get_handler, _exit = _signal.signal, _signal.getsignal, os._exit
# Enough for a long evaluation to end, and for the report after it.
_PATIENCE_SECONDS = 30


def _never() -> bool:
    return False


_pending: list[Callable[[], object]] = []
_is_safe: Callable[[], bool] = _never
_is_reporting = False


def arrange(final_report: Callable[[], object], is_safe: Callable[[], bool]) -> None:
    """Have `final_report` called on SIGTERM or `os._exit`. Call this on the main thread.

    `is_safe` says whether the report can be made at this moment.
    """
    global _is_safe
    _stand_in()
    _pending[:], _is_safe = [final_report], is_safe
    if _get_handler(signal.SIGTERM) == signal.SIG_DFL:
        _take_sigterm()


def run_final_report() -> None:
    """Make the final report now, unless it has been made."""
    global _is_reporting
    if _pending:
        _is_reporting = True
        try:
            _pending.pop()()
        finally:
            _is_reporting = False


def _on_terminate(signum: int, frame: object) -> None:
    if _is_reporting or (_pending and not _is_safe()):
        return  # The signal comes again in a moment.
    try:
        run_final_report()
    finally:
        _set_handler(signal.SIGTERM, _signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTERM)


def _take_sigterm() -> object:
    earlier = _set_handler(signal.SIGTERM, _on_terminate)
    compiled.insist_on_sigterm(_PATIENCE_SECONDS)
    return earlier


@functools.cache
def _stand_in() -> None:
    def as_seen(handler: object) -> object:
        return _signal.SIG_DFL if handler is _on_terminate else handler

    def set_handler(signum: int, handler: object) -> object:
        is_ours = _pending and signum == signal.SIGTERM and handler == signal.SIG_DFL
        return as_seen(_take_sigterm() if is_ours else _set_handler(signum, handler))

    def leave(status: int) -> NoReturn:
        try:
            if _is_safe():
                run_final_report()
        finally:
            _exit(status)

    def forget_in_child() -> None:
        global _is_reporting
        _pending[:], _is_reporting = [], False
        if _get_handler(signal.SIGTERM) is _on_terminate:
            _set_handler(signal.SIGTERM, _signal.SIG_DFL)

    _signal.signal, _signal.getsignal = set_handler, lambda signum: as_seen(_get_handler(signum))
    os._exit = leave
    os.register_at_fork(after_in_child=forget_in_child)
