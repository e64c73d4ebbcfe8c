"""Whose code a file is, and how to cite a line of it."""

import functools
import os
import re
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

from .notebook import cell_name

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STDLIB, _SCRIPTS = sysconfig.get_path("stdlib"), sysconfig.get_path("scripts")
_SITE_PACKAGES = re.compile(r".*[/\\](site|dist)-packages[/\\]")
_ENTRY_POINT, _ENTRY_POINT_BYTES = re.compile(rb"sys\.argv\[0\] = .*\s+sys\.exit\("), 1024
_FIRST_NAMES = re.compile(rb"^[^/,\n]+", re.MULTILINE)


@functools.lru_cache(maxsize=4096)
def _spellings(path: str) -> tuple[str, ...]:
    """Return the path as given, and with its links followed.

    Either can be the one that shows whose file it is. Homebrew and uv reach a whole Python through
    a link, and uv and conda can link each installed file to a cache.
    """
    return (path, os.path.realpath(path)) if os.path.isabs(path) else (path,)


def _path_within(filename: str, folder: str) -> str:
    """The file's path from the folder, or "" if it is not in there."""
    for name in _spellings(filename):
        for start in _spellings(folder):
            if name.startswith(start := os.path.join(start, "")):
                return name.removeprefix(start)
    return ""


def is_ours(filename: str) -> bool:
    return filename.startswith(_OURS)


@functools.lru_cache(maxsize=4096)
def is_command(filename: str) -> bool:
    """Whether the file is a script that pip wrote for a command, or a link to pyarray's own."""
    if _path_within(filename, _SCRIPTS) or os.path.basename(filename) == "pyarray":
        return True
    if not filename.endswith(".py") and os.path.isfile(filename):
        with suppress(OSError), open(filename, "rb") as script:
            return bool(_ENTRY_POINT.search(script.read(_ENTRY_POINT_BYTES)))
    return False


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    """Return the top-level names that the installers' records in this folder list."""
    names: list[bytes] = []
    for record in Path(folder).glob("*.dist-info/RECORD"):
        with suppress(OSError):
            names += _FIRST_NAMES.findall(record.read_bytes())
    return frozenset(map(os.fsdecode, names))


@functools.lru_cache(maxsize=4096)
def _path_in_library(filename: str) -> str:
    """The file's path from the folder that it was installed in, or "" if it was not installed.

    With `pip install --target`, that can be any folder on `sys.path`.
    """
    for name in _spellings(filename):
        if found := _SITE_PACKAGES.match(name):
            return name[found.end() :]
    for entry in [entry for entry in sys.path if type(entry) is str]:
        with suppress(OSError):  # The working folder is gone.
            path = _path_within(filename, folder := os.path.abspath(entry))
            if path and path.partition(os.sep)[0] in _installed_in(folder):
                return path
    return ""


@functools.lru_cache(maxsize=4096)
def is_plumbing(filename: str) -> bool:
    """Whether the file is pyarray's or the standard library's, which never choose to use MLX."""
    is_standard = _path_within(filename, _STDLIB) and not _path_in_library(filename)
    return bool(is_standard) or is_ours(filename) or filename.startswith("<frozen ")


@functools.lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    return not (is_plumbing(filename) or is_command(filename) or _path_in_library(filename))


def cite(filename: str, line: int) -> str:
    short = cell_name(filename) or _path_in_library(filename) or _path_within(filename, _STDLIB)
    with suppress(OSError):  # The working folder is gone.
        short = short or _path_within(filename, os.getcwd())
    return f"{short or filename}:{line}"
