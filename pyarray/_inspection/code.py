"""Whose code a file is, and how to cite a line of it."""

import functools
import gc
import inspect
import os
import re
import sysconfig
from contextlib import suppress
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

import mlx.core as mx

from pyarray._base.notebook import cell_name

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STDLIB = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_INSTALLED = re.compile(r".*[/\\](site|dist)-packages[/\\]")
Transform: type = type(mx.grad(mx.exp))
"""The class of what `compile`, `grad` and `vmap` return."""


def is_ours(filename: str) -> bool:
    return filename.startswith(_OURS)


@functools.lru_cache(maxsize=4096)
def is_plumbing(filename: str) -> bool:
    """Whether the file is pyarray's or the standard library's, which never choose to use MLX."""
    return is_ours(filename) or (filename.startswith(_STDLIB) and not _INSTALLED.match(filename))


@functools.lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    return not is_plumbing(filename) and not _INSTALLED.match(filename)


def is_worth_tracing(frame: FrameType) -> bool:
    """Arrays made in any other frame are put down to its nearest caller that is."""
    filename = frame.f_code.co_filename
    return is_users(filename) or ("mx" in frame.f_globals and not is_plumbing(filename))


def cite(filename: str, line: int) -> str:
    short = cell_name(filename) or _INSTALLED.sub("", filename)
    with suppress(OSError):  # The working folder is gone.
        short = short.removeprefix(os.getcwd() + os.sep)
    return f"{short}:{line}"


def code_of(function: Any) -> CodeType | None:
    """The Python code that calling `function` runs first."""
    for _ in range(16):
        cls = type(function)
        if cls is FunctionType:
            return function.__code__  # type: ignore[no-any-return]
        if cls is MethodType or issubclass(cls, staticmethod):
            function = function.__func__
        elif issubclass(cls, functools.partial):
            function = function.func
        elif cls is Transform:
            function = gc.get_referents(function)[-1]
        else:
            function = inspect.getattr_static(cls, "__call__", None)
    return None


def compiled_body(transform: object) -> CodeType | None:
    """The code that this traces, if `compile` made it."""
    # Beside the function, `compile` keeps its inputs and outputs, and `vmap` its axes.
    parts = gc.get_referents(transform)[1:]
    compiled = len(parts) == 3 and int not in (type(parts[0]), type(parts[1]))
    return code_of(parts[2]) if compiled else None
