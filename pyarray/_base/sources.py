"""Whose code a file is, and how to cite a line of it."""

import functools
import os
import re
import sysconfig
from contextlib import suppress

from .notebook import cell_name

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STDLIB = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_SCRIPTS = sysconfig.get_path("scripts") + os.sep
_INSTALLED = re.compile(r".*[/\\](site|dist)-packages[/\\]")


def is_ours(filename: str) -> bool:
    return filename.startswith(_OURS)


def is_command(filename: str) -> bool:
    """Whether it is a script that pip wrote. pyarray's own can be a link from elsewhere."""
    return filename.startswith(_SCRIPTS) or os.path.basename(filename) == "pyarray"


@functools.lru_cache(maxsize=4096)
def is_plumbing(filename: str) -> bool:
    """Whether the file is pyarray's or the standard library's, which never choose to use MLX."""
    return is_ours(filename) or (filename.startswith(_STDLIB) and not _INSTALLED.match(filename))


@functools.lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    return not (is_plumbing(filename) or is_command(filename) or _INSTALLED.match(filename))


def cite(filename: str, line: int) -> str:
    short = cell_name(filename) or _INSTALLED.sub("", filename).removeprefix(_STDLIB[0])
    with suppress(OSError):  # The working folder is gone.
        short = short.removeprefix(os.getcwd() + os.sep)
    return f"{short}:{line}"
