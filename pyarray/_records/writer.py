"""Appending to a recording's file. `pyarray run` opens one before MLX is imported."""

import fcntl
import os
import re
import warnings
from contextlib import suppress
from pathlib import Path

from pyarray._base import ranks
from pyarray._base.files import FilePath

from . import storage


def for_this_rank(path: FilePath) -> FilePath:
    """`run.rank1.jsonl` for `run.jsonl`, unless the program has put its rank in the name."""
    rank, name = ranks.rank(), Path(path).name
    if rank is None or re.search(rf"(?<!\d)0*{rank}(?!\d)", name):
        return path
    return ranked(path, rank)


def ranked(path: FilePath, rank: object) -> Path:
    return Path(path).with_stem(f"{Path(path).stem}.rank{rank}")


def is_being_written(path: FilePath) -> bool:
    with open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


class Writer:
    """Appends lines to a recording. A failure to write never breaks the recorded program."""

    def __init__(self, path: FilePath) -> None:
        self._path = os.path.abspath(for_this_rank(path))
        self._descriptor: int | None = self._open(os.O_CREAT)
        with suppress(OSError):  # By this, a reader can tell when the program is gone.
            fcntl.flock(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        self._identity = os.fstat(self._descriptor)
        self._written, header = 0, storage.header("recording") | ranks.tag()
        # An earlier recording goes only once the disk has shown that it takes more.
        if earlier := self._identity.st_size:
            self.write(header)
            os.truncate(self._path, earlier if self._descriptor is None else 0)
        self.write(header)

    def _open(self, flags: int = 0) -> int:
        return os.open(self._path, os.O_WRONLY | os.O_APPEND | flags, 0o666)

    def _is_ours(self, descriptor: int) -> bool:
        """Whether the descriptor still leads to our file.

        A daemon closes the descriptors that it inherits, and its own files then get their numbers.
        """
        try:
            return os.path.samestat(os.fstat(descriptor), self._identity)
        except OSError:
            return False

    def write(self, entry: object, *, optional: bool = False) -> None:
        if self._descriptor is None or (optional and self._written > storage.MAX_BYTES // 4):
            return
        line = storage.dumps(entry).encode() + b"\n"
        try:
            self._written += len(line)
            if self._written > storage.MAX_BYTES:
                raise OSError("it has reached the largest size that pyarray reads")
            if not self._is_ours(self._descriptor):
                self._descriptor = self._open()
            if os.write(self._descriptor, line) != len(line):
                raise OSError("the disk is full")
        except OSError as error:
            self.close()
            with suppress(Warning):
                warnings.warn(f"pyarray stopped writing {self._path!r}: {error}.", stacklevel=2)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None and self._is_ours(descriptor):
            os.close(descriptor)
