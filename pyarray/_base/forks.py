"""Noticing forks, and the other Pythons that a program starts.

`import pyarray` runs this, so it imports only what every Python has loaded already.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

has_parents_streams = False
"""Whether this is a child that has its parent's streams of MLX, and so not their threads."""
_forks = 0


def watch() -> None:
    os.register_at_fork(after_in_parent=_count, after_in_child=_note_streams)


def _count() -> None:
    global _forks
    _forks += 1


def _note_streams() -> None:
    global has_parents_streams
    has_parents_streams = "mlx.core" in sys.modules


def started() -> tuple[int, bool]:
    """Return a value that changes when the program forks, or first uses `multiprocessing`."""
    # `multiprocessing` imports this as it starts a process, by whichever method.
    return _forks, "multiprocessing.popen_fork" in sys.modules


def notes(before: object, others: "Sequence[object]" = ()) -> list[str]:
    """Return a report's note on unwatched children, if there were any.

    `before` is from `started`, and `others` are children that began in another way.
    """
    note = (
        "The program started child processes, which were not watched. `pyarray run --children` "
        "watches them."
    )
    return [note] if others or started() != before else []
