"""A recording on disk: one JSON object a line, appended as the program goes."""

import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from pyarray._inspection import storage
from pyarray._inspection.sample import Sample

_MAX_SAMPLES = 400


class Samples(list[Sample]):
    """Keeps the newest samples, and ever fewer of the older ones."""

    def add(self, sample: Sample) -> None:
        if len(self) >= _MAX_SAMPLES:
            half = _MAX_SAMPLES // 2
            gap = (self[-half].seconds - self[0].seconds) / (half // 2)
            kept = self[:1]
            for older in self[1:-half]:
                if gap > 0 and older.seconds - kept[-1].seconds >= gap:
                    kept.append(older)
            self[:-half] = kept
        self.append(sample)


class Writer:
    """A failure to write never breaks the program that is being recorded."""

    def __init__(self, path: storage.FilePath) -> None:
        self._file = open(path, "wb", buffering=0)  # noqa: SIM115
        self._written = 0
        self.write(storage.header("recording"))

    def write(self, entry: dict[str, Any], *, optional: bool = False) -> None:
        line = storage.dumps(entry).encode() + b"\n"
        if self._file.closed or (optional and self._written > storage.MAX_BYTES // 4):
            return
        try:
            self._written += len(line)
            if self._written > storage.MAX_BYTES:
                raise OSError("it has reached the largest size that pyarray reads")
            if self._file.write(line) != len(line):
                raise OSError("the disk is full")
        except OSError as error:
            self.close()
            with suppress(Warning):
                warnings.warn(
                    f"pyarray stopped writing {self._file.name!r}: {error}.", stacklevel=2
                )

    def close(self) -> None:
        self._file.close()


def read(lines: Iterable[dict[str, Any]]) -> list[Sample]:
    samples = Samples()
    for line in lines:
        if "sample" in line:
            samples.add(storage.build(Sample, line["sample"]))
    if not samples:
        raise ValueError("the recording ended before its first sample")
    return samples
