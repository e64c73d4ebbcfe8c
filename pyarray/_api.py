"""The public names. `__init__.py` loads this, and with it MLX, when one is first asked for."""

from ._arrays.array import Array as Array
from ._arrays.constructors import declare as declare
from ._arrays.constructors import from_value as from_value
from ._arrays.constructors import from_values as from_values
from ._arrays.track import track as track
from ._base.errors import FreedArrayError as FreedArrayError
from ._base.errors import InUseError as InUseError
from ._base.errors import PinError as PinError
from ._base.errors import PyArrayError as PyArrayError
from ._budget.batches import iter_batches as iter_batches
from ._budget.batches import map_batches as map_batches
from ._budget.guard import budget as budget
from ._budget.overrun import MemoryBudgetError as MemoryBudgetError
from ._config import telemetry
from ._config.config import Config as Config
from ._config.settings import configure as configure
from ._diagnosis.report import Finding as Finding
from ._diagnosis.report import LeakKind as LeakKind
from ._diagnosis.report import LeakReport as LeakReport
from ._diagnosis.snapshot import Snapshot as Snapshot
from ._diagnosis.snapshot import load_snapshot as load_snapshot
from ._inspection.gather import gather_memory as gather_memory
from ._inspection.snapshot import snapshot as snapshot
from ._inspection.why import why as why
from ._ipython.extension import load_ipython_extension as load_ipython_extension
from ._ipython.extension import unload_ipython_extension as unload_ipython_extension
from ._lifetime.compact import compact as compact
from ._lifetime.pins import pin as pin
from ._lifetime.pins import pinned as pinned
from ._lifetime.pins import unpin as unpin
from ._lifetime.result import SweepResult as SweepResult
from ._lifetime.scope import scope as scope
from ._lifetime.scope import scoped as scoped
from ._lifetime.sweep import free as free
from ._lifetime.sweep import sweep as sweep
from ._peaks.estimate import estimate as estimate
from ._recording.find_leaks import find_leaks as find_leaks
from ._recording.recorder import mark as mark
from ._recording.recorder import record as record
from ._reporters.live_arrays import live_arrays as live_arrays
from ._reporters.log import log_arrays as log_arrays

telemetry.listen()
