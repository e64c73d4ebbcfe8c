"""Explicit lifetimes for MLX arrays, and answers when their memory grows."""

from ._arrays.array import Array
from ._arrays.constructors import declare, from_value, from_values
from ._arrays.track import track
from ._base.errors import FreedArrayError, PinError, PyArrayError
from ._budget.batches import iter_batches, map_batches
from ._budget.gather import gather_memory
from ._budget.guard import budget
from ._budget.overrun import MemoryBudgetError
from ._config import telemetry as _telemetry  # noqa: F401
from ._config.config import Config
from ._config.settings import configure
from ._diagnosis.compact import compact
from ._diagnosis.leaks import find_leaks
from ._diagnosis.recorder import mark, record
from ._diagnosis.report import Finding, LeakKind, LeakReport
from ._inspection.snapshot import Snapshot, load_snapshot, snapshot
from ._inspection.why import why
from ._ipython.extension import load_ipython_extension as load_ipython_extension
from ._ipython.extension import unload_ipython_extension as unload_ipython_extension
from ._lifetime import assignment as _assignment  # noqa: F401
from ._lifetime.pins import pin, pinned, unpin
from ._lifetime.scope import scope, scoped
from ._lifetime.sweep import SweepResult, free, sweep
from ._peaks.estimate import estimate
from ._reporters import displays as _displays  # noqa: F401
from ._reporters.charts import plots as _plots  # noqa: F401
from ._reporters.log import log_arrays
from ._reporters.table import live_arrays

__all__ = [
    "Array",
    "Config",
    "Finding",
    "FreedArrayError",
    "LeakKind",
    "LeakReport",
    "MemoryBudgetError",
    "PinError",
    "PyArrayError",
    "Snapshot",
    "SweepResult",
    "budget",
    "compact",
    "configure",
    "declare",
    "estimate",
    "find_leaks",
    "free",
    "from_value",
    "from_values",
    "gather_memory",
    "iter_batches",
    "live_arrays",
    "load_snapshot",
    "log_arrays",
    "map_batches",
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
