"""The garbage collector."""

import gc

from pyarray._base.blocks import Block

collect = gc.collect
referents = gc.get_referents


class paused(Block):
    """No collection runs in here, so looking frees nothing.

    Not a generator: a walk would reach its frame, which ends up referring to the walk's caller.
    """

    def __enter__(self) -> None:
        self._is_open = gc.isenabled()
        gc.disable()

    def _close(self) -> None:
        if self._is_open:
            gc.enable()
