"""Finding the Python code behind a callable."""

import functools
import inspect
from types import CodeType, FunctionType, MethodType
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from pyarray._cpython.collector import referents
from pyarray._probe import probe
from pyarray._probe.probe import is_array


def code_of(function: Any) -> CodeType | None:
    """Return the Python code that calling `function` runs first."""
    for _ in range(16):
        cls = type(function)
        if cls is FunctionType:
            return function.__code__  # type: ignore[no-any-return]
        if cls is MethodType or issubclass(cls, staticmethod):
            function = function.__func__
        elif issubclass(cls, functools.partial):
            function = function.func
        elif cls is probe.Function:
            function = function.__wrapped__
        elif cls is probe.Transform:
            function = referents(function)[-1]
        else:
            function = inspect.getattr_static(cls, "__call__", None)
    return None


def compiled_body(transform: object) -> CodeType | None:
    """Return the code that a function from `mx.compile` traces, or None for any other."""
    # Beside the function, `compile` keeps its inputs and outputs, and `vmap` its axes.
    parts = referents(transform)[1:]
    if len(parts) != 3:
        return None
    flat: Any = tree_flatten(parts[:2])
    leaves = [leaf for _, leaf in flat]
    are_axes = int in map(type, leaves) and not any(map(is_array, leaves))
    return None if are_axes else code_of(parts[2])


def compiles() -> bool:
    """Whether compiled functions keep their traces. MLX has no getter for that."""
    runs: list[None] = []
    function = mx.compile(lambda: runs.append(None))
    function()
    function()
    return len(runs) == 1
