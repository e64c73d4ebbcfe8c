"""Where Python meets C and C++: foreign pointers, odd arrays, lost errors, the compiled model."""

import asyncio
import collections
import contextvars
import functools
import itertools
import os
import queue
import re
import shutil
import struct
import sys
import threading
import types
import weakref
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from structlog.testing import capture_logs
from support.memory import MIB, active, has_data, plain_megabyte
from support.processes import ROOT, python, run_code

import pyarray as pa
from pyarray._model import loader


def through_cffi(array):
    view = pytest.importorskip("cffi").FFI().from_buffer("float[]", array)
    return lambda: view[5]


def through_struct(array):
    view = struct.iter_unpack("f", array)
    return lambda: next(view)[0]


@pytest.mark.parametrize("reader_of", [through_cffi, through_struct])
def test_c_code_that_holds_a_buffer_and_exports_none_keeps_it(kind, reader_of):
    make, options = kind
    with pa.scope(**options) as scope:
        read = reader_of(array := make(7.0))
    usurper = plain_megabyte(9.0)
    assert (read(), usurper[0].item()) == (7, 9)
    assert "may be a view that points into it" in scope.result.skipped[0].reason
    del read
    assert len(pa.free(array).freed) == 1


class Slotted:
    __slots__ = ("array",)

    def __init__(self, array):
        self.array = array


def in_a_queue(array):
    (inbox := queue.SimpleQueue()).put(array)
    return inbox


def in_a_context(array):
    (context := contextvars.Context()).run(contextvars.ContextVar("x").set, array)
    return context


def in_a_future(array):
    (future := asyncio.Future(loop=(loop := asyncio.new_event_loop()))).set_result(array)
    loop.close()
    return future


def in_a_cache(array):
    (cached := functools.lru_cache(2)([array].pop))()
    return cached


def thread_local(array):
    (local := threading.local()).array = array
    return local


def suspended(array):
    yield array


HARMLESS = {
    "slots": Slotted,
    "named tuple": collections.namedtuple("Pair", "array"),
    "deque": lambda a: collections.deque([a]),
    "ordered": lambda a: collections.OrderedDict(a=a),
    "default": lambda a: collections.defaultdict(list, a=a),
    "set": lambda a: {a},
    "namespace": lambda a: types.SimpleNamespace(a=a),
    "module": lambda a: nn.Sequential(a),
    "closure": lambda a: lambda: a,
    "generator": suspended,
    "stop": StopIteration,
    "repeat": itertools.repeat,
    "slice": slice,
    "queue": in_a_queue,
    "context": in_a_context,
    "future": in_a_future,
    "cache": in_a_cache,
    "thread local": thread_local,
    "compiled": lambda a: mx.compile(lambda: None, inputs=a),
}


@pytest.mark.parametrize("hold", HARMLESS.values(), ids=HARMLESS)
def test_the_interpreters_own_holders_do_not_stop_a_free(hold):
    with pa.scope(include_untracked=True) as scope:
        _holder = hold(mx.ones(1))
    assert (len(scope.result.freed), scope.result.skipped) == (1, ())


class Checked(mx.array):
    def __init__(self, values):
        if values is None:
            raise ValueError("empty")
        super().__init__(values)


def test_a_half_built_array_is_no_array():
    with pa.record(), pa.scope(include_untracked=True):
        with pytest.raises(ValueError, match="empty") as caught:
            Checked(None)
        holder = [caught.value, mx.array.__new__(mx.array), Checked(mx.arange(1024))]
        assert pa.estimate(holder).bytes >= 4096
        assert [a.shape for a in pa.snapshot().arrays if "holder" in a.holder] == [(1024,)]
        assert pa.why(holder, shared=True) and pa.track(holder) and not pa.compact(holder).freed
        assert len(pa.free(holder).freed) == 1


@pytest.mark.native
@pytest.mark.parametrize("evaluate", [mx.eval, mx.array.item, np.array, memoryview])
@pytest.mark.parametrize("is_older", [False, True])
def test_a_strict_budget_sees_a_subclass(evaluate, is_older):
    def make():
        return type(mx.array)("Tensor", (mx.array,), {})(mx.arange(10 * MIB).sum())

    older = make() if is_older else None
    with pa.budget(active() + 8 * MIB, strict=True), capture_logs():
        mx.reset_peak_memory()
        with pytest.raises(pa.MemoryBudgetError):
            evaluate(older if is_older else make())
        assert mx.get_peak_memory() < active() + MIB


@pytest.mark.parametrize(
    "use",
    [lambda n: mx.zeros((n,)), lambda n: mx.ones(1).reshape((n,)), lambda n: mx.eye(n)],
)
def test_a_refusal_is_not_lost_when_mlx_evaluates_an_argument(use):
    with pa.budget(active() + 8 * MIB, strict=True), capture_logs():
        with pytest.raises(pa.MemoryBudgetError):
            use(mx.arange(10 * MIB).min() + 1)
        with pytest.raises(ValueError, match="broadcast"):
            mx.ones(2) + mx.ones(3)


@pytest.mark.parametrize(
    "signpost",
    [
        lambda model: contextvars.ContextVar("cache"),
        weakref.proxy,
        weakref.ref,
        lambda model: weakref.WeakValueDictionary(model=model),
    ],
)
def test_a_pin_that_would_protect_nothing_is_refused(signpost):
    model = nn.Linear(2, 2)
    with pytest.raises(TypeError, match="without holding it"):
        pa.pin(signpost(model))


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_scope_follows_an_await_through_a_generator(is_cancelled):
    made = []

    async def work():
        try:
            await asyncio.sleep(0)
        finally:
            made.append(mx.ones(4))

    class Request:
        def __await__(self):
            return (yield from work().__await__())

    async def request():
        with pa.scope(include_untracked=True):
            await Request()

    async def main():
        task = asyncio.create_task(request())
        await asyncio.sleep(0)
        if is_cancelled:
            task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    assert [has_data(array) for array in made] == [False]


def deep(depth=300):
    return deep(depth - 1) if depth else mx.ones(1)


def test_deep_in_the_stack_each_array_still_goes_to_the_scope_that_is_running():
    made = collections.defaultdict(list)

    def stream(name):
        with pa.scope(include_untracked=True):
            while (yield made[name].append(deep())):
                pass

    first, second = stream("first"), stream("second")
    next(first), next(second)
    for _ in range(2):
        for steps in (first, second):
            steps.send(True)
            made["neither"].append(deep())
    first.close()
    alive = {name: set(map(has_data, arrays)) for name, arrays in made.items()}
    second.close()
    assert alive == {"first": {False}, "second": {True}, "neither": {True}}


def test_deep_in_a_chain_of_awaits_each_task_keeps_its_own():
    async def nested(depth):
        if depth:
            return await nested(depth - 1)
        await asyncio.sleep(0)
        return mx.ones(1)

    async def request():
        with pa.scope(include_untracked=True):
            return await nested(200), await asyncio.create_task(nested(200)), await nested(200)

    assert list(map(has_data, asyncio.run(request()))) == [False, True, False]


ESTIMATE = "import mlx.core as mx, pyarray as pa; print(pa.estimate(mx.arange(4096)).bytes)"


@pytest.fixture
def cache(tmp_path):
    """A cache of its own, and a compiler that is only a copy from the real one."""
    loader.load()
    real = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    built = next(Path(real).glob(f"pyarray/model-{mx.__version__}-{loader._fingerprint()}-*.so"))
    (compiler := tmp_path / "compiler").write_text(
        f"#!{sys.executable}\nimport shutil, sys\n"
        f"shutil.copy({str(built)!r}, sys.argv[sys.argv.index('-o') + 1])"
    )
    compiler.chmod(0o755)
    return os.environ | {"XDG_CACHE_HOME": str(tmp_path), "CXX": str(compiler)}


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:4096] + bytes(len(b) - 4096)]
)
@pytest.mark.once
def test_a_damaged_library_is_built_again(cache, tmp_path, damage):
    run_code(ESTIMATE, env=cache)
    (kept,) = (tmp_path / "pyarray").iterdir()
    kept.write_bytes(damage(whole := kept.read_bytes()))
    assert run_code(ESTIMATE, env=cache).stdout == "16384\n"
    assert [file.read_bytes() for file in (tmp_path / "pyarray").iterdir()] == [whole]


@pytest.mark.parametrize(
    ("header", "is_mlx"),
    [
        ("#error no member named 'state' in 'mlx::core::Sort'", True),
        ('#include "mlx/gone.h"', True),
        ('#include "Python_without_its_headers.h"', False),
    ],
)
@pytest.mark.once
def test_an_error_against_a_later_mlx_is_not_called_a_missing_compiler(tmp_path, header, is_mlx):
    (tmp_path / "newer.h").write_text(header)
    flags = f"-Wfatal-errors -include {tmp_path / 'newer.h'}"
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "CXXFLAGS": flags}
    code = f"import mlx.core; mlx.core.__version__ = '0.99.0'\n{ESTIMATE}"
    error = python("-c", code, env=env).stderr.splitlines()[-1]
    assert ("does not compile against MLX 0.99.0" in error) == is_mlx
    assert ("needs a C++ compiler" in error) != is_mlx


@pytest.mark.once
def test_a_primitive_with_no_rule_is_named_and_a_strict_budget_warns_once(tmp_path):
    """One has none if it is in a row that cannot read its settings."""
    shutil.copytree(ROOT / "pyarray", tmp_path / "pyarray")
    table = (rules := tmp_path / "pyarray/_model/rules/rules.h").read_text()
    for row, added in (("Transpose", "Exp"), ("Slice", "Cos"), ("Sort Partition", "Scan")):
        table = re.sub(rf'\{{"{added}", [^\n]*\n', "", table)
        assert f'{{"{row}",' in table
        table = table.replace(f'{{"{row}",', f'{{"{row} {added}",')
    rules.write_text(table)
    code = """
        import mlx.core as mx, pyarray as pa, structlog.testing
        print(pa.estimate(mx.sort(mx.cos(mx.exp(mx.ones((8, 8)))).cumsum().T)[1:]).unknown)
        for option in ("strict", "fit"):
            with structlog.testing.capture_logs() as logs, pa.budget("1 GiB", **{option: True}):
                for function in (mx.sin, mx.exp, mx.exp, mx.cos):
                    mx.eval(function(mx.ones(8)))
            print([log["operations"] for log in logs if log["event"] == "pyarray.no_rule"])
        """
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "CXXFLAGS": "-O0"}
    unknown, *warned = run_code(code, cwd=tmp_path, env=env).stdout.splitlines()
    assert unknown == "['Cos', 'Exp', 'Scan']" and warned == ["[['Exp'], ['Cos']]"] * 2


@pytest.mark.once
def test_with_no_compiler_reports_and_helpers_say_what_they_leave_out(tmp_path):
    code = """
        import warnings, mlx.core as mx, pyarray as pa
        from pyarray.testing import assert_no_leaks, assert_released
        state = [mx.array(0.0)]
        def step():
            mx.eval(x := mx.arange(1 << 16))
            state[0] = state[0] + x.sum()
        report = pa.find_leaks(step)
        print(*[finding.kind for finding in report.findings], *report.notes)
        print(repr(pa.snapshot()).splitlines()[-1])
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert_no_leaks(int)
            assert_released(mx.array(1))
        print(*[warning.message for warning in caught], sep="\\n")
        pa.free(scale := pa.from_value(2.0, name="scale"))
        result = lambda: mx.exp(scale)
        for use in (lambda: mx.eval(result()), lambda: mx.export_function("f", result)):
            try:
                use()
            except pa.FreedArrayError as error:
                assert "'scale'" in str(error)
            else:
                raise SystemExit("It was used.")
        """
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "CXX": "no-such-compiler"}
    lines = run_code(code, cwd=tmp_path, env=env).stdout.splitlines()
    assert len(lines) == 4 and all(loader.HOW_TO_INSTALL in line for line in lines)
    assert lines[0].startswith("pending_graph Sizes of pending graphs are left out.")
    assert "may go unnoticed" in lines[2] and "cannot be named" in lines[3]
