"""What tracking adds to one lazy operation."""

import compileall
import subprocess
import sys
from collections.abc import Callable, Iterator
from weakref import ref

import mlx.core as mx

import pyarray as pa
import pyarray.core as core

from .measure import Row, compare, per_call

CALLS = 20_000
last = [None]


class Bare(mx.array):
    """The least that tracking can do. It has no owner and no registry."""

    __slots__ = ()

    def __add__(self, other: mx.array, add: Callable = mx.array.__add__) -> mx.array:
        result = add(self, other)
        result.__class__ = Bare
        last[0] = ref(result)
        return result


def bare_exp(x: mx.array, exp: Callable = mx.exp) -> mx.array:
    result = exp(x)
    result.__class__ = Bare
    last[0] = ref(result)
    return result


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
    yield compare("`x + x` on an `Array`", per_call("x + x", x=tracked), raw, 1.8, 41)
    for statement in ("-x", "x[1:]"):
        ours, theirs = per_call(statement, x=tracked), per_call(statement, x=plain)
        yield compare(f"`{statement}` on an `Array`", ours, theirs, None)
    ours, theirs = per_call("f(x)", f=core.exp, x=tracked), per_call("f(x)", f=mx.exp, x=plain)
    yield compare("`pyarray.core.exp(x)`", ours, theirs, 2.2, 41)
    bare = mx.ones(4)
    bare.__class__ = Bare
    yield compare(
        "Floor of `x + x`: a method, a class change and a weak reference",
        per_call("x + x", x=bare),
        raw,
        None,
        41,
    )
    yield compare(
        "Floor of `exp(x)`: the same", per_call("f(x)", f=bare_exp, x=bare), theirs, None, 41
    )
    work = "`import pyarray`, against importing mlx.core, numpy and structlog"
    yield compare(work, importing("pyarray"), importing("mlx.core, numpy, structlog"), 1.2)
    ours, theirs = importing("pyarray, structlog"), importing("mlx.core, numpy, structlog")
    yield compare("The same with structlog, which the first log imports", ours, theirs, 1.2)
