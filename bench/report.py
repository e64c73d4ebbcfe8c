"""`pyarray report` on large files, against only parsing their JSON."""

import json
import tempfile
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx

import pyarray as pa
from pyarray._commands.inputs import read
from pyarray._reporters.page import page

from .measure import Row, compare, timed

DAY = 86_400


def snapshot(path: Path) -> None:
    arrays = [mx.array(i) for i in range(100_000)]
    pa.snapshot().save(path)
    arrays.clear()


def recording(path: Path) -> None:
    """A sample every 5 seconds, more than a real run takes, and a scope and a mark a second."""
    with pa.record(path), pa.scope("request"):
        arrays = {name: mx.array(0) for name in "abcdefghij"}
        pa.mark()
    arrays.clear()
    header, *lines = map(json.loads, path.read_text().splitlines())
    sample, scope, mark = (
        [line for line in lines if kind in line][-1] for kind in ("sample", "scope", "mark")
    )
    with path.open("w") as file:
        print(json.dumps(header), file=file)
        for second in range(DAY):
            sample["sample"]["seconds"] = scope["seconds"] = mark["seconds"] = second
            sample["sample"].update(occasion="evaluation", ticks=second, evaluations=second)
            for line in (scope, mark) if second % 5 else (sample, scope, mark):
                print(json.dumps(line), file=file)


def measure(work: str, path: Path) -> Row:
    ours = timed(lambda: page("run", read(str(path))))
    theirs = timed(lambda: deque(map(json.loads, path.read_text().splitlines()), 0))
    return compare(f"The report of {work}, against parsing its JSON", ours, theirs, None, 3)


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        for work, write in (("100,000 arrays", snapshot), ("a day-long recording", recording)):
            write(path := Path(folder, "file"))
            yield measure(work, path)
