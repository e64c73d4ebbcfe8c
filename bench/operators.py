"""What tracking adds to one lazy operation."""

import compileall
import subprocess
import sys
from collections.abc import Callable, Iterator

import mlx.core as mx

import pyarray as pa
import pyarray.core as core
from pyarray._native.probe import process_bytes

from .measure import Row, compare, peak_row, per_call

CALLS = 20_000


def in_new_process(imports: str) -> Callable[[], float]:
    code = (
        f"import gc, timeit, {imports}, mlx.core as mx; x = mx.ones(4); print(min(timeit.repeat("
        f"'x + x', 'gc.enable()', number={CALLS}, repeat=15, globals=globals())) / {CALLS})"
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
    yield compare(
        "Plain `x + x` with pyarray imported",
        in_new_process("pyarray.core"),
        in_new_process("numpy"),
        1.0,
        rounds=11,
    )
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
    work = "`import pyarray`, against importing mlx.core, numpy and structlog"
    yield compare(work, importing("pyarray"), importing("mlx.core, numpy, structlog"), 1.2)
    ours, theirs = importing("pyarray, structlog"), importing("mlx.core, numpy, structlog")
    yield compare("The same with structlog, which the first log imports", ours, theirs, 1.2)
