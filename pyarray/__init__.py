"""Explicit lifetimes for MLX arrays, and answers when their memory grows."""

from ._inspection.census import live_arrays
from ._lifetime.array import Array
from ._lifetime.constructors import declare, from_value, from_values
from ._lifetime.errors import FreedArrayError, PinError, PyArrayError
from ._lifetime.pins import pin, pinned, unpin
from ._lifetime.scope import scope, scoped
from ._lifetime.sweep import SweepResult, free, sweep
from ._lifetime.track import track
from ._surfaces.log import log_arrays

__all__ = [
    "Array",
    "FreedArrayError",
    "PinError",
    "PyArrayError",
    "SweepResult",
    "declare",
    "free",
    "from_value",
    "from_values",
    "live_arrays",
    "log_arrays",
    "pin",
    "pinned",
    "scope",
    "scoped",
    "sweep",
    "track",
    "unpin",
]
