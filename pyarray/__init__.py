"""Explicit lifetimes for MLX arrays, and answers when their memory grows."""

from ._diagnosis.compact import compact
from ._diagnosis.leaks import find_leaks
from ._diagnosis.recorder import mark, record
from ._diagnosis.report import Finding, LeakKind, LeakReport
from ._inspection.census import live_arrays
from ._inspection.holding import why
from ._inspection.snapshot import Snapshot, load_snapshot, snapshot
from ._lifetime.array import Array
from ._lifetime.constructors import declare, from_value, from_values
from ._lifetime.errors import FreedArrayError, PinError, PyArrayError
from ._lifetime.pins import pin, pinned, unpin
from ._lifetime.scope import scope, scoped
from ._lifetime.sweep import SweepResult, free, sweep
from ._lifetime.track import track
from ._surfaces import charts as _charts  # noqa: F401
from ._surfaces import displays as _displays  # noqa: F401
from ._surfaces.extension import load_ipython_extension as load_ipython_extension
from ._surfaces.extension import unload_ipython_extension as unload_ipython_extension
from ._surfaces.log import log_arrays

__all__ = [
    "Array",
    "Finding",
    "FreedArrayError",
    "LeakKind",
    "LeakReport",
    "PinError",
    "PyArrayError",
    "Snapshot",
    "SweepResult",
    "compact",
    "declare",
    "find_leaks",
    "free",
    "from_value",
    "from_values",
    "live_arrays",
    "load_snapshot",
    "log_arrays",
    "mark",
    "pin",
    "pinned",
    "record",
    "scope",
    "scoped",
    "snapshot",
    "sweep",
    "track",
    "unpin",
    "why",
]
