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
_STDLIB = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_SCRIPTS = sysconfig.get_path("scripts") + os.sep
_SITE_PACKAGES = re.compile(r".*[/\\](site|dist)-packages[/\\]")
_ENTRY_POINT, _ENTRY_POINT_BYTES = re.compile(rb"sys\.argv\[0\] = .*\s+sys\.exit\("), 1024
_FIRST_NAMES = re.compile(rb"^[^/,\n]+", re.MULTILINE)


def is_ours(filename: str) -> bool:
    return filename.startswith(_OURS)


@functools.lru_cache(maxsize=4096)
def is_command(filename: str) -> bool:
    """Whether it is a script that pip wrote. pyarray's own can be a link from elsewhere."""
    if filename.startswith(_SCRIPTS) or os.path.basename(filename) == "pyarray":
        return True
    if not filename.endswith(".py") and os.path.isfile(filename):
        with suppress(OSError), open(filename, "rb") as script:
            return bool(_ENTRY_POINT.search(script.read(_ENTRY_POINT_BYTES)))
    return False


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    """The packages and modules that an installer's records list there."""
    names: list[bytes] = []
    for record in Path(folder).glob("*.dist-info/RECORD"):
        with suppress(OSError):
            names += _FIRST_NAMES.findall(record.read_bytes())
    return frozenset(map(os.fsdecode, names))


@functools.lru_cache(maxsize=4096)
def _library_folder(filename: str) -> str:
    """Where the file was installed, or "". With `pip install --target`, that is any folder."""
    if found := _SITE_PACKAGES.match(filename):
        return found[0]
    for entry in [entry for entry in sys.path if type(entry) is str]:
        with suppress(OSError):  # The working folder is gone.
            folder = os.path.join(os.path.abspath(entry), "")
            name = filename.removeprefix(folder).partition(os.sep)[0]
            if filename.startswith(folder) and name in _installed_in(folder):
                return folder
    return ""


@functools.lru_cache(maxsize=4096)
def is_plumbing(filename: str) -> bool:
    """Whether the file is pyarray's or the standard library's, which never choose to use MLX."""
    return is_ours(filename) or (filename.startswith(_STDLIB) and not _library_folder(filename))


@functools.lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    return not (is_plumbing(filename) or is_command(filename) or _library_folder(filename))


def cite(filename: str, line: int) -> str:
    short = cell_name(filename) or filename.removeprefix(_library_folder(filename) or _STDLIB[0])
    with suppress(OSError):  # The working folder is gone.
        short = short.removeprefix(os.getcwd() + os.sep)
    return f"{short}:{line}"
