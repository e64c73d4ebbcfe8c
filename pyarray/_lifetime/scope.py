"""Scopes: free what was made inside, unless it was kept."""

import functools
import inspect
import os
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, Self, TypeVar, overload

import mlx.core as mx

from pyarray._arrays import freed, registry
from pyarray._arrays.graph import buffer_size
from pyarray._base import events
from pyarray._base.errors import BadTypeError, BadValueError
from pyarray._base.interrupt_safe import InterruptSafeContext
from pyarray._base.logger import emit_warning
from pyarray._base.sources import cite, is_ours
from pyarray._cpython.frames import call_site, stack
from pyarray._holders.code import code_of
from pyarray._holders.walk import namespaces_of
from pyarray._probe import probe
from pyarray._probe.probe import is_array

from . import pins
from .result import SweepResult
from .sweep import release

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_PLAIN = "it is a plain MLX array; to free it, pass include_untracked=True or pa.track() it"
_YIELDS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_AWAITS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE
# A scope that frees nothing warns if it leaves this much in plain arrays.
_WORTH_A_WARNING = 1 << 20

Line = tuple[str, int]
"""A file's name and a line's number."""

_warned = set[Line]()


class Scope(InterruptSafeContext):
    """The `with` block that `scope()` returns."""

    result: SweepResult
    """What the scope freed. Empty until it ends."""

    def __init__(self, name: str | None, include_untracked: bool, line: Line | None) -> None:
        """`line` is where the user asked for the scope. It is None for pyarray's own scopes."""
        self.name, self._line = registry.check_name(name), line
        self.result = SweepResult()
        self._include_untracked = include_untracked
        self._owner: probe.Owner | None = None
        self._kept_arrays: list[weakref.ref[mx.array]] = []
        self._kept_holders: list[object] = []

    @overload
    def keep(self, obj: T, /) -> T: ...
    @overload
    def keep(self, *objs: Any) -> tuple[Any, ...]: ...
    def keep(self, *objs: Any) -> Any:
        """Let arrays, or what holders hold when the scope ends, pass to the enclosing scope."""
        if self._owner is None:
            raise BadValueError("This scope is not open. Call keep() inside its `with` block.")
        for obj in objs:
            if is_array(obj):
                self._kept_arrays.append(weakref.ref(obj))
                continue
            self._kept_holders.append(obj)
            # An iterator lets go of its items as it is read.
            if any("__next__" in members for members in namespaces_of(type(obj))):
                self._kept_arrays += map(weakref.ref, probe.arrays_under([obj]))
        return objs[0] if len(objs) == 1 else objs

    def __enter__(self) -> Self:
        if self._is_open:
            raise BadValueError("This scope is already open. Call scope() again for a nested one.")
        probe.make_ready()
        probe.check()
        _close_others_after_fork()
        self._is_open, self._endings = True, events.begin("scope", self.name)
        self._owner = probe.Owner()
        self._owner.open(_anchor(sys._getframe(1)))
        return self

    def _finish(self) -> None:
        if self._owner:
            probe.check()  # If it was too early for that when the scope began.
            self.result = self._release(self._owner)
            if self.result.skipped and not self.result.freed:
                self._warn_of_plain_arrays()
            self._close()
            events.end(self._endings, self.result)

    def _close(self) -> None:
        if self._owner:
            self._owner.close()
        self._kept_arrays, self._kept_holders, self._owner, self._is_open = [], [], None, False

    def _untracked(self) -> list[mx.array]:
        """Return the plain arrays that have been made in this scope so far."""
        return self._owner.arrays(False) if self._owner else []

    def _release(self, owner: probe.Owner) -> SweepResult:
        left = {} if self._include_untracked else dict.fromkeys(map(id, self._untracked()), _PLAIN)
        arrays = owner.arrays(None)
        if not arrays:
            return SweepResult()
        scope = f"scope {self.name!r}" if self.name else "a scope"
        cause = freed.Cause(
            f"was freed when {scope} ended at {call_site()}",
            "To use it afterwards, pass it to scope.keep() or pin what holds it.",
        )
        return release(arrays, cause, keep=self._kept(), doubts=left)

    def _kept(self) -> list[object]:
        return self._kept_holders + [array() for array in self._kept_arrays]

    def _warn_of_plain_arrays(self) -> None:
        """Say, once for the scope's line, that it needs `include_untracked` to be of any use."""
        if not self._line or self._line in _warned:
            return
        skipped = sum(each.nbytes for each in self.result.skipped if each.reason == _PLAIN)
        if skipped < _WORTH_A_WARNING:
            return
        loose = probe.not_under(self._untracked(), [*pins.roots(), *self._kept()])
        # A pending array has no buffer, and a broadcast has one that is smaller than it.
        left = sum(min(array.nbytes, buffer_size(array) or 0) for array in loose)
        if left < _WORTH_A_WARNING:
            return
        _warned.add(self._line)
        fix = (
            "this scope freed nothing, since the results of mlx.core and mlx.nn are plain arrays. "
            "To free those too, pin what must survive, such as a model, an optimizer or a cache, "
            "and pass include_untracked=True"
        )
        emit_warning("pyarray.untracked", site=cite(*self._line), bytes=left, fix=fix)


def scope(name: str | None = None, *, include_untracked: bool = False) -> Scope:
    """A `with` block that frees the `Array`s made in it, unless they are kept or pinned.

    With `include_untracked` it frees the plain MLX arrays made in it too.
    """
    caller = sys._getframe(1)
    file = caller.f_code.co_filename
    return Scope(name, include_untracked, None if is_ours(file) else (file, caller.f_lineno))


@overload
def scoped(function: F, *, include_untracked: bool = False) -> F: ...
@overload
def scoped(*, include_untracked: bool = False) -> Callable[[F], F]: ...
def scoped(function: Any = None, *, include_untracked: bool = False) -> Any:
    """Run each call of a function, or `async def`, in a scope. What it returns survives.

    Write `@scoped`, or `@scoped(include_untracked=True)` to free plain MLX arrays too.
    """
    if function is None:
        return functools.partial(scoped, include_untracked=include_untracked)
    if not callable(function):
        raise BadTypeError(
            "Write @pa.scoped, or @pa.scoped(include_untracked=True). The scope gets the "
            "function's name."
        )
    name = getattr(function, "__qualname__", type(function).__name__)
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise BadTypeError(
            f"Cannot scope {name}, a generator: its work happens after it returns. Put "
            "`with pa.scope():` around each step inside it."
        )

    code = code_of(function)
    line = (code.co_filename, code.co_firstlineno) if code else None

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with Scope(name, include_untracked, line) as opened:
            return opened.keep(function(*args, **kwargs))

    @functools.wraps(function)
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        with Scope(name, include_untracked, line) as opened:
            return opened.keep(await function(*args, **kwargs))

    return call_async if inspect.iscoroutinefunction(function) else call


def _anchor(caller: FrameType) -> FrameType | None:
    """The frame of the generator or task that the calling code runs in, if any.

    While that is suspended, other code runs on the thread, and its arrays are not the scope's.
    """
    for frame in stack(caller):
        flags = frame.f_code.co_flags
        if not flags & (_YIELDS | inspect.CO_COROUTINE):
            continue
        driver = frame.f_back.f_code if frame.f_back else None
        if flags & _YIELDS:
            # A context manager yields to the block that the scope is meant for.
            if not driver or driver.co_name not in ("__enter__", "__aenter__"):
                return frame
        elif not driver or not driver.co_flags & _AWAITS:
            return frame
    return None


@functools.cache
def _close_others_after_fork() -> None:
    """In a forked child, close the scopes of other threads, which would otherwise never end."""

    def close_others() -> None:
        for owner in probe.open_scopes():
            if not owner.is_this_threads:
                owner.close()

    os.register_at_fork(after_in_child=close_others)
