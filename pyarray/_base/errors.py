"""`PyArrayError` and its subclasses. `MemoryBudgetError` alone is in `_budget/overrun.py`."""

KNOWN_MLX = "0.32.5"


class PyArrayError(Exception):
    """The base of every error that pyarray raises."""


class FreedArrayError(PyArrayError, RuntimeError):
    """An array was used after it was freed, or declared and never set."""


class PinError(PyArrayError):
    """A pin that is not there was removed, or a pinned array was to be freed."""


class InUseError(PyArrayError, RuntimeError):
    """Replacing an array's buffer, or reading its graph, would be unsafe now."""


class BadValueError(PyArrayError, ValueError):
    """An argument has the right type and a wrong value."""


class BadTypeError(PyArrayError, TypeError):
    """An argument has the wrong type."""


class BadFileError(PyArrayError, ValueError):
    """A file is not one that pyarray wrote, or cannot be read by this version."""


class MissingExtraError(PyArrayError, ImportError):
    """An optional package is not installed."""


class NoModelError(PyArrayError, RuntimeError):
    """The model of MLX's evaluation could not be compiled."""


class WeightError(PyArrayError, RuntimeError):
    """An offloaded weight could not be read from its file, or spilled."""


class ConfigError(PyArrayError, ValueError):
    """A setting, or the file that it is in, is wrong."""


class LoadError(PyArrayError, RuntimeError):
    """No provider could load a model."""


def unsupported(symptom: str) -> PyArrayError:
    return PyArrayError(
        f"pyarray cannot work safely with this MLX: {symptom}. Nothing was freed. "
        f"Upgrade pyarray, or install mlx {KNOWN_MLX}."
    )
