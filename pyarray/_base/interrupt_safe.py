"""Context managers that close even if a `KeyboardInterrupt` lands in their own code.

No `try` can cover the first instruction of `__exit__`. But a `with` statement holds its bound
`__exit__` from before `__enter__` until it is left in any way, so the end of that object is a
sure sign.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any


class _Exit:
    def __get__(
        self, block: "InterruptSafeContext | None", cls: "type[InterruptSafeContext]"
    ) -> Callable[..., None]:
        if block is None:
            return cls._leave
        bound = partial(cls._leave, block)
        if not block._is_open:
            block._watch_for_end = weakref.ref(bound, block._end)
        return bound


class InterruptSafeContext:
    __exit__ = _Exit()
    _is_open = False
    _watch_for_end: Any = None

    def _finish(self) -> None:
        """Do the work at the end of the block. An interruption may cut this short."""

    def _close(self) -> None:
        """Undo as much of `__enter__` as has happened. This may be called again."""

    def _leave(self, *exc_info: object) -> None:
        try:
            self._finish()
        finally:
            self._end()

    def _end(self, *_: object) -> None:
        self._close()
        self._is_open, self._watch_for_end = False, None
