"""What `pyarray run` adds to copying a model in from NumPy, and to work under a deep stack."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from .beside import RUN, output
from .measure import Row, compare

COPYING = """
import sys, time, numpy as np, mlx.core as mx, mlx.nn as nn, mlx_lm
from mlx.utils import tree_map
model = nn.Sequential(*[nn.Linear(128, 128) for _ in range(int(sys.argv[1]))])
start = time.perf_counter()
model.update(tree_map(lambda p: mx.array(np.ones(p.shape, np.float32)), model.parameters()))
mx.eval(model.parameters())
print(time.perf_counter() - start)
"""

DESCENDING = """
import sys, time, mlx.core as mx
sys.setrecursionlimit(10**6)
def descend(depth):
    if depth:
        return descend(depth - 1)
    start = time.perf_counter()
    for i in range(200):
        mx.eval(mx.ones(3) + i)
    print(time.perf_counter() - start)
descend(int(sys.argv[1]))
"""


def seconds(*arguments: object, times: float = 1, plus: float = 0) -> Callable[[], float]:
    return lambda: times * float(output(*arguments)) + plus


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        (copying := Path(folder, "copying.py")).write_text(COPYING)
        (descending := Path(folder, "descending.py")).write_text(DESCENDING)
        for layers in (200, 1000, 4000, 16_000):
            work = f"Copying {layers:,} layers in, against twice the plain time and half a second"
            allowed = seconds(copying, layers, times=2, plus=0.5)
            yield compare(work, seconds(*RUN, copying, layers), allowed, 1.0, 3)
        work = "200 evaluations under 10,000 calls, against under 30 and a second"
        allowed = seconds(*RUN, descending, 30, plus=1)
        yield compare(work, seconds(*RUN, descending, 10_000), allowed, 1.0, 3)
