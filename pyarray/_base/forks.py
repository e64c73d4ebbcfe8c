"""Whether the program has started Pythons of its own."""

import functools
import os
import sys
from collections.abc import Sequence

_forks = 0


def started() -> tuple[int, bool]:
    """Something that changes when it starts its first, from the first call of this on."""
    _count_forks()
    # `multiprocessing` imports this as it starts a process, by whichever method.
    return _forks, "multiprocessing.popen_fork" in sys.modules


@functools.cache
def _count_forks() -> None:
    def count() -> None:
        global _forks
        _forks += 1

    os.register_at_fork(after_in_parent=count)


def notes(before: object, others: Sequence[object] = ()) -> list[str]:
    """For a report. `before` is from `started`, and `others` are children that began otherwise."""
    note = (
        "The program started child processes, which were not watched. `pyarray run --children` "
        "watches them."
    )
    return [note] if others or started() != before else []
