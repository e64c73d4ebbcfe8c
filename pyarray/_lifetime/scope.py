"""Scopes: free what was made inside, unless it was kept."""

import dis
import functools
import inspect
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, Self, TypeVar, cast, overload

from pyarray._arrays import births, freed, registry
from pyarray._base import events
from pyarray._base.blocks import Block
from pyarray._base.errors import BadTypeError, BadValueError
from pyarray._base.weak import weak_if_possible
from pyarray._cpython.frames import call_site, package_of, stack
from pyarray._holders import threads

from .sweep import SweepResult, release

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Scope(Block):
    """What `scope()` returns."""

    result: SweepResult
    """What the scope freed. Empty until it ends."""

    def __init__(self, name: str | None, include_untracked: bool) -> None:
        self.name = registry.check_name(name)
        self.result = SweepResult()
        self._include_untracked = include_untracked
        self._watch: threads.Watch | None = None
        self._ledger: registry.ScopeLedger | None = None
        self._kept: list[Callable[[], object]] = []

    @overload
    def keep(self, obj: T, /) -> T: ...
    @overload
    def keep(self, *objs: Any) -> tuple[Any, ...]: ...
    def keep(self, *objs: Any) -> Any:
        """Let arrays, or what holders hold when the scope ends, pass to the enclosing scope."""
        if self._ledger is None:
            raise BadValueError("This scope is not open. Call keep() inside its `with` block.")
        self._kept += map(weak_if_possible, objs)
        return objs[0] if len(objs) == 1 else objs

    def __enter__(self) -> Self:
        if self._is_open:
            raise BadValueError("This scope is already open. Call scope() again for a nested one.")
        self._is_open, self._endings = True, events.begin("scope", self.name)
        if self._include_untracked:
            # Before the mark, or a thread could make an array between the two unseen.
            self._watch = threads.Watch()
            self._watch.open()
        ledger = registry.ScopeLedger(births.open_mark(self), _yielding_frame(sys._getframe(1)))
        self._awaited: list[None] = []
        if self._watch and ledger.task:
            # The loop runs this only if the task suspends, and before it resumes.
            sys.modules["asyncio"].get_running_loop().call_soon(self._awaited.append, None)
        self._ledger = ledger
        registry.open_scope(ledger)
        return self

    def _finish(self) -> None:
        if self._ledger:
            self.result = self._release(self._ledger)
            self._close()
            events.end(self._endings, self.result)

    def _close(self) -> None:
        if self._is_open:
            if self._ledger:
                registry.close_scope(self._ledger)
            if self._watch:
                self._watch.close()
            births.close_mark(self)
            self._kept, self._ledger, self._watch, self._is_open = [], None, None, False

    def _release(self, ledger: registry.ScopeLedger) -> SweepResult:
        arrays = births.since(ledger.epoch) if self._watch else []
        doubts = {}
        if arrays and (reason := self._doubt(ledger)):
            plain = {*map(id, arrays)} - {*map(id, ledger.arrays())}
            doubts = dict.fromkeys(plain, f"{reason}, and a plain array has no known owner")
        arrays += ledger.arrays()
        if not arrays:
            return SweepResult()
        scope = f"scope {self.name!r}" if self.name else "a scope"
        cause = freed.Cause(
            f"was freed when {scope} ended at {call_site()}",
            "To use it afterwards, pass it to scope.keep() or pin what holds it.",
        )
        return release(arrays, cause, keep=[kept() for kept in self._kept], doubts=doubts)

    def _doubt(self, ledger: registry.ScopeLedger) -> str | None:
        if ledger.generator:
            return "the scope spans a yield, so the generator's caller may have run"
        if self._awaited:
            return "the scope awaited, so another task may have run"
        if self._watch and (thread := self._watch.intruder()):
            return f"thread {thread!r} ran during the scope and may use MLX"
        return None


def scope(name: str | None = None, *, include_untracked: bool = False) -> Scope:
    """A `with` block that frees the `Array`s made in it, unless they are kept or pinned.

    With `include_untracked` it frees the plain MLX arrays made in it too.
    """
    return Scope(name, include_untracked)


def scoped(function: F) -> F:
    """Run each call of a function, or `async def`, in a scope. What it returns survives."""
    if not callable(function):
        raise BadTypeError(
            "Write @pa.scoped with no arguments. For options, use `with pa.scope()`."
        )
    name = getattr(function, "__qualname__", type(function).__name__)
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise BadTypeError(
            f"Cannot scope {name}, a generator: its work happens after it returns. Put "
            "`with pa.scope():` around each step inside it."
        )

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with scope(name) as opened:
            return opened.keep(function(*args, **kwargs))

    @functools.wraps(function)
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        with scope(name) as opened:
            return opened.keep(await function(*args, **kwargs))

    return cast(F, call_async if inspect.iscoroutinefunction(function) else call)


def _yielding_frame(caller: FrameType) -> FrameType | None:
    """The frame of the generator whose `with` block this is, if the block has a `yield`."""
    for frame in stack(caller):
        # A context manager yields to the block that the scope is meant for.
        entering = frame.f_code.co_name in ("__enter__", "__aenter__")
        if entering or package_of(frame) == "contextlib":
            continue
        if not frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR):
            return None
        if not (frame.f_back and frame.f_back.f_code.co_name in ("__enter__", "__aenter__")):
            return frame if _block_yields(frame.f_code, frame.f_lasti) else None
    return None


@functools.lru_cache(maxsize=256)
def _block_yields(code: CodeType, start: int) -> bool:
    """Whether a `yield` is inside the block entered at `start`, by who handles its errors."""
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]

    def handlers(offset: int) -> list[int]:
        found: list[int] = []
        while entry := next((e for e in entries if e.start <= offset < e.end), None):
            if entry.target in found:
                break
            found.append(offset := entry.target)
        return found

    later = [op for op in dis.get_instructions(code) if op.offset > start]
    block = set(handlers(later[0].offset))
    return any(op.opname == "YIELD_VALUE" and block <= set(handlers(op.offset)) for op in later)
