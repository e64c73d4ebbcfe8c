"""One thread that does jobs in order, behind a bounded queue."""

import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from pyarray._base.errors import InUseError
from pyarray._base.logger import emit
from pyarray._probe.probe import arrays_under

from .results import PROGRESS, Status


class Worker:
    def __init__(self, room: int, on_status: Callable[[Status], object] | None) -> None:
        self.room = threading.Semaphore(room)
        self._here = here = threading.local()
        self.pool = ThreadPoolExecutor(1, "pyarray.runtime", setattr, (here, "working", True))
        self._size, self._on_status = room, on_status

    def take_room(self, timeout: float | None) -> None:
        if not self.room.acquire(timeout=0 if vars(self._here) else timeout):
            raise InUseError(
                f"The queue is full, with {self._size} runs. Wait for a result, or make the "
                "Runtime with a larger max_queued."
            )

    def refuse_own_thread(self, verb: str) -> None:
        if vars(self._here):
            raise InUseError(
                f"Cannot {verb} from a model or a callback: the worker would wait for itself. "
                "Do it on another thread."
            )

    def announce(self, session: str, state: str, tag: object = None) -> None:
        try:
            if self._on_status:
                self._on_status(Status(session, state, PROGRESS[state], tag))
        except Exception as error:
            with suppress(Exception):
                emit("warning", "pyarray.status", dropped=state, error=repr(error))


def without_frames(error: BaseException) -> BaseException:
    """Return the error with its traceback as a note, since frames would hold the run's arrays."""
    text = "".join(traceback.format_tb(error.__traceback__))
    related: list[Any] = [error]
    for each in related:
        each.__traceback__ = None
        if isinstance(each, AttributeError):
            each.obj = None
        if arrays_under([each.args]):
            each.args = (str(each),)
        others = [each.__cause__, each.__context__]
        others += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        related += [e for e in others if e is not None and not any(e is r for r in related)]
    error.add_note(f"On the runtime's worker:\n{text.rstrip()}")
    return error
