"""What tracking adds to one lazy operation."""

import compileall
import subprocess
import sys
from collections.abc import Callable, Iterator

import mlx.core as mx

import pyarray as pa
import pyarray.core as core
from pyarray._probe.probe import process_bytes

from .measure import Row, compare, peak_row, per_call

CALLS = 20_000


def in_new_process(start: str, statement: str = "x + x") -> Callable[[], float]:
    code = (
        f"import gc, timeit, mlx.core as mx; {start}; x = mx.ones(4); print(min(timeit.repeat("
        f"{statement!r}, 'gc.enable()', number={CALLS}, repeat=15, globals=globals())) / {CALLS})"
    )
    return lambda: float(subprocess.check_output([sys.executable, "-c", code]))


def importing(modules: str) -> Callable[[], float]:
    compileall.compile_dir(pa.__path__[0], quiet=1)  # As installing does.
    code = f"import time; t = time.perf_counter(); import {modules}; print(time.perf_counter() - t)"
    return lambda: float(subprocess.check_output([sys.executable, "-c", code]))


def bounded(plain: mx.array, tracked: pa.Array) -> Row:
    sizes = []
    with pa.scope(include_untracked=True):
        for pairs in (50_000, 5_000_000):
            for _ in range(pairs):
                plain + plain
                tracked + tracked
            sizes.append(process_bytes())
    work = "The process after ten million operations in a scope, against after 100,000"
    return peak_row(work, sizes[1:], sizes[:1])


def rows() -> Iterator[Row]:
    plain, tracked = mx.ones(4), pa.track(mx.ones(4))
    raw_mlx, imported = "import numpy", "import numpy, pyarray.core"
    swept = f"{imported}; freed = pyarray.from_value(1); pyarray.sweep()"
    for work, start, statement in (
        ("Plain `x + x` with pyarray imported", imported, "x + x"),
        ("The same after a sweep", swept, "x + x"),
        ("Plain `x.tolist()` of an evaluated array after a sweep", swept, "x.tolist()"),
    ):
        ours, theirs = in_new_process(start, statement), in_new_process(raw_mlx, statement)
        yield compare(work, ours, theirs, 1.02, rounds=11)
    raw = per_call("x + x", x=plain)
    yield compare("`x + x` on an `Array`", per_call("x + x", x=tracked), raw, 1.4, 41)
    for statement in ("-x", "x[1:]"):
        ours, theirs = per_call(statement, x=tracked), per_call(statement, x=plain)
        yield compare(f"`{statement}` on an `Array`", ours, theirs, None)
    ours, theirs = per_call("f(x)", f=core.exp, x=tracked), per_call("f(x)", f=mx.exp, x=plain)
    yield compare("`pyarray.core.exp(x)`", ours, theirs, 1.4, 41)

    def in_a_scope() -> float:
        with pa.scope(include_untracked=True):
            return raw()

    yield compare("Plain `x + x` in an `include_untracked` scope", in_a_scope, raw, 1.1, 41)
    yield bounded(plain, tracked)
    work = "Importing pyarray and what `pa.scope` needs, against mlx.core, numpy and structlog"
    ours, theirs = importing("pyarray; pyarray.scope"), importing("mlx.core, numpy, structlog")
    yield compare(work, ours, theirs, 1.2)
