"""What `pyarray run` costs beside a data set: of small arrays, and of plain objects."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from .measure import Row, compare, timed

SMALL_ARRAYS = """
import sys, time, mlx.core as mx
class Example:
    def __init__(self, i):
        self.tokens = mx.array([i] * 4)
data = [Example(i) for i in range(int(sys.argv[1]))]
for i in range(100):
    mx.eval(data[i].tokens + 1)
if sys.argv[2:]:
    from pyarray import snapshot
    start = time.perf_counter()
    snapshot()
    print(time.perf_counter() - start)
"""

PLAIN_OBJECTS = """
import sys, mlx.core as mx
data, history = [{"tokens": [i]} for i in range(int(sys.argv[1]))], []
for i in range(200):
    history.append(mx.ones(10_000) * i)
    mx.eval(history[-1])
"""
RUN = "-m", "pyarray", "run"


def output(*arguments: object) -> bytes:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, check=True).stdout


def added(script: Path, count: int) -> Callable[[], float]:
    """The time that a data set of this size adds to a run, start-up left out."""
    large, small = (timed(lambda n=n: output(*RUN, script, n)) for n in (count, 100))
    return lambda: large() - small()


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        (arrays := Path(folder, "arrays.py")).write_text(SMALL_ARRAYS)
        (objects := Path(folder, "objects.py")).write_text(PLAIN_OBJECTS)
        for count in (10_000, 100_000):
            work = f"`pyarray run` beside {count:,} small arrays, against one `snapshot()`"
            snapshot = lambda count=count: float(output(arrays, count, "snapshot"))  # noqa: E731
            yield compare(work, added(arrays, count), snapshot, 5.0, 3)
        watched = timed(lambda: output(*RUN, objects, 500_000))
        plain = timed(lambda: output(objects, 500_000))
        work = "`pyarray run` on a leak beside 500,000 plain objects, start-up included"
        yield compare(work, watched, plain, None, 3)
