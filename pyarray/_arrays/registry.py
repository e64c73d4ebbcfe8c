"""Who owns each tracked array, and what it is called. Nothing here keeps an array alive."""

import sys
import threading
import weakref
from itertools import compress, repeat
from operator import call, is_not
from types import FrameType
from typing import Any

import mlx.core as mx

from pyarray._base.errors import BadTypeError
from pyarray._base.weak import Table
from pyarray._cpython.locking import lock

BATCH = 256

names: Table[str] = Table()
tracked_holders: Table[str] = Table()


def set_name(array: mx.array, name: str | None) -> None:
    names.set(array, check_name(name))


def check_name(name: str | None) -> str | None:
    if name is not None and not isinstance(name, str):
        raise BadTypeError(f"A name is a str or None, not {type(name).__name__}.")
    return name


class Ledger:
    """The arrays of one owner. Dead references are dropped in batches, which is the cheapest."""

    def __init__(self) -> None:
        self.refs: list[weakref.ref[mx.array]] = []
        self._survivors = 0

    def add(self, array: mx.array) -> None:
        self.refs.append(weakref.ref(array))
        if not len(self.refs) % BATCH:
            self.tidy()

    def tidy(self) -> None:
        with lock:
            if (size := len(self.refs)) >= 2 * self._survivors:
                refs = self.refs[:size]
                self.refs[:size] = compress(refs, map(is_not, map(call, refs), repeat(None)))
                self._survivors = len(self.refs)

    def arrays(self) -> list[mx.array]:
        return [array for ref in self.refs.copy() if (array := ref()) is not None]

    def move_to(self, other: "Ledger") -> None:
        other.refs += self.refs
        self.refs.clear()
        other.tidy()


class ScopeLedger(Ledger):
    """The arrays of an open scope."""

    def __init__(self, epoch: int, generator: FrameType | None) -> None:
        super().__init__()
        self.epoch = epoch
        self.generator = generator
        self.task = current_task()
        self.thread = local.owner


def current_task() -> Any:
    asyncio = sys.modules.get("asyncio")
    return asyncio.current_task() if asyncio and asyncio._get_running_loop() else None


class ThreadLedger(Ledger):
    """The arrays that a thread made outside any scope, and its open scopes by task."""

    def __init__(self, token: object) -> None:
        super().__init__()
        self.token = weakref.ref(token)
        self.scopes: dict[object, list[ScopeLedger]] = {}

    def running_scopes(self) -> list[ScopeLedger]:
        """The scopes that the code running now is inside, outermost first."""
        scopes = self.scopes.get(None, [])
        if task := current_task():
            scopes = scopes + self.scopes.get(task, [])
        # A suspended generator's frame has no caller.
        return [scope for scope in scopes if not scope.generator or scope.generator.f_back]


_threads: list[ThreadLedger] = []
_finished = Ledger()
unowned = Ledger()
"""Arrays adopted because a tracked holder came to hold them. Any thread may have made them."""


class _Token:
    """Lives exactly as long as its thread."""


class _Local(threading.local):
    refs: list[weakref.ref[mx.array]] | None
    """Where new arrays go, or None while that depends on who is running."""

    def __init__(self) -> None:
        self.token = _Token()
        self.owner = ThreadLedger(self.token)
        self.refs = self.owner.refs
        with lock:
            _retire_threads()
            _threads.append(self.owner)


def _retire_threads() -> None:
    for thread in [thread for thread in _threads if thread.token() is None]:
        thread.move_to(_finished)
        _threads.remove(thread)


local = _Local()


def current() -> Ledger:
    """The owner of an array made now."""
    scopes = local.owner.running_scopes()
    return scopes[-1] if scopes else local.owner


def sweepable() -> list[Ledger]:
    with lock:
        _retire_threads()
    return [_finished, local.owner, *local.owner.running_scopes()]


def open_scope(scope: ScopeLedger) -> None:
    scope.thread.scopes.setdefault(scope.task, []).append(scope)
    _route()


def close_scope(scope: ScopeLedger) -> None:
    """Pass the scope's arrays to the scope around it. This may be called again."""
    thread = scope.thread
    outer = thread.running_scopes() if thread is local.owner else []
    heir = next((s for s in reversed(outer) if s.epoch < scope.epoch), thread)
    if others := [s for s in thread.scopes.get(scope.task, ()) if s is not scope]:
        thread.scopes[scope.task] = others
    else:
        thread.scopes.pop(scope.task, None)
    _route()
    scope.move_to(heir)


def _route() -> None:
    scopes = local.owner.scopes
    fixed = len(scopes) == (None in scopes) and not any(s.generator for s in scopes.get(None, ()))
    local.refs = current().refs if fixed else None
