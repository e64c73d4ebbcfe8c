"""Explicit lifetimes for MLX arrays, and answers when their memory grows."""

# The `pyarray` command starts here, and must import nothing that the program has yet to set up.
from ._base import forks as _forks

_forks.watch()

TYPE_CHECKING = False

__all__ = [
    "Array",
    "Config",
    "Finding",
    "FreedArrayError",
    "InUseError",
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

if TYPE_CHECKING:
    from ._api import *
else:

    def __getattr__(name: str) -> object:
        if name not in (*__all__, "load_ipython_extension", "unload_ipython_extension"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import _api

        globals()[name] = value = getattr(_api, name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__} - {"TYPE_CHECKING"})
