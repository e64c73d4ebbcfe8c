"""What the probe sees, and that a program cannot tell that it is there."""

import contextlib
import copy
import functools
import gc
import io
import pickle
import sys
import threading
import weakref

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.core import exp
from support.backend import ON_GPU
from support.memory import dlpack_view, has_data
from support.processes import run_code
from support.threads import on_thread

import pyarray as pa
from pyarray._probe import probe


@contextlib.contextmanager
def watching(stacks=False, on_evaluation=None):
    probe.make_ready()
    probe.watch(token := object(), stacks, on_evaluation)
    try:
        yield
    finally:
        probe.unwatch(token)


def loaded(x):
    mx.save(file := io.BytesIO(), x)
    file.seek(0)
    return mx.load(file, format="npy")


def compiled_state(x):
    state = {"total": x}
    mx.compile(lambda: state.update(total=state["total"] + 1), inputs=state, outputs=state)()
    return state["total"]


WAYS = {
    "operator": lambda x: 2 * x,
    "imported early": exp,
    "constructor": lambda x: mx.array(np.ones(3)),
    "index": lambda x: x[1:],
    "iteration": lambda x: next(iter(x)),
    "property": lambda x: x.T,
    "at": lambda x: x.at[0].add(1),
    "bound method": lambda x: functools.partial(x.sum)(),
    "in a list": lambda x: mx.split(x, 2)[1],
    "submodule": lambda x: mx.fast.rms_norm(x, None, 1e-5),
    "random": lambda x: mx.random.normal((2,)),
    "layer": nn.relu,
    "load": loaded,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "copy": copy.deepcopy,
    "compile": mx.compile(lambda x: x * 2 + 1),
    "compiled state": compiled_state,
    "grad of a tree": lambda x: mx.value_and_grad(lambda t: t["w"].sum())({"w": x})[1]["w"],
    "vmap": mx.vmap(mx.exp),
    "vjp": lambda x: mx.vjp(mx.exp, [x], [x])[1][0],
    "checkpoint": mx.checkpoint(mx.exp),
    "custom function": mx.custom_function(lambda x: x * 3),
}


@pytest.mark.parametrize("make", WAYS.values(), ids=WAYS)
def test_a_scope_frees_an_array_however_it_was_made(make):
    x = mx.ones((4, 4))
    with pa.scope(include_untracked=True):
        made = make(x)
    assert (has_data(made), has_data(x)) == (False, True)


def test_a_function_made_at_run_time_is_seen_whenever_it_was_made(tmp_path):
    run_code(
        """
        import mlx.core as mx, pyarray as pa
        x = mx.ones(2)
        mx.export_function("exp.mlxfn", mx.exp, x)
        for _ in ("before the first scope", "between scopes"):
            function = mx.import_function("exp.mlxfn")
            with pa.scope(include_untracked=True):
                (made,) = function(x)
            assert not made.valid
        """,
        cwd=tmp_path,
    )


def test_what_mlx_only_passes_on_is_not_new():
    older, inputs = mx.ones(2), [mx.ones(2)]
    with pa.scope(include_untracked=True):
        older += 1
        mx.custom_function(lambda x: x)(older)
        mx.compile(lambda: inputs[0] * 2, inputs=inputs)()
    assert older.tolist() == [2, 2] and has_data(inputs[0])


def test_a_birth_has_its_order_scope_and_stack():
    def make():
        return mx.ones(1)

    older, theirs = make(), []
    with watching(stacks=True):
        first, line = make(), sys._getframe().f_lineno
        on_thread(lambda: theirs.append(make()))
        with pa.scope():
            inside = make()
            assert list(map(id, probe.running_owners()[0].arrays(None))) == [id(inside)]
        calls = probe.birth_stack(first).calls
        assert (probe.order(older), probe.birth_stack(older)) == (0, None)
        assert calls[0] == (make.__code__, make.__code__.co_firstlineno + 1)
        assert calls[1] == (sys._getframe().f_code, line)
        assert probe.order(theirs[0]) == probe.order(first) + 1
    assert not probe.order(first)
    with watching():
        assert probe.order(unrecorded := make()) and probe.birth_stack(unrecorded) is None


EVALUATIONS = [
    *(mx.eval, mx.async_eval, mx.array.item, mx.array.tolist, bool, int, float, repr, str),
    *("{:.1f}".format, np.array, memoryview, dlpack_view, pickle.dumps),
    lambda x: mx.save(io.BytesIO(), x),
]


@pytest.mark.parametrize("evaluate", EVALUATIONS)
@pytest.mark.parametrize("adopt", [pa.track, lambda x: x])
def test_every_evaluation_is_seen_on_its_thread(evaluate, adopt):
    seen = []

    def callback(evaluated):
        if evaluated:
            seen.append(threading.current_thread().name)
        mx.eval(mx.ones(1))  # Must not call it again.

    def work():
        x = adopt(mx.array(1.0) + 1)
        assert seen == []
        evaluate(x)

    with watching(on_evaluation=callback):
        on_thread(work)
    assert seen and set(seen) == {"worker"} and len(seen) <= 2


@pytest.mark.parametrize("evaluate", [mx.eval, memoryview])
def test_a_callbacks_error_comes_from_the_call_that_evaluated(evaluate):
    x = mx.ones(1)
    with watching(on_evaluation=lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        evaluate(x)
    pa.free(x)  # No view is left behind.


def test_a_watcher_is_called_after_as_many_births_as_it_asks_for():
    calls = []

    def callback(evaluated):
        calls.append(ticks := probe.counters()[0])
        return ticks + 10

    with watching(on_evaluation=callback):
        for _ in range(35):
            mx.array(1)
    assert [tick - calls[0] for tick in calls] == [0, 10, 20, 30]


USES = {
    "operand": (lambda x: 1 + x, True),
    "in a list": (lambda x: mx.concatenate([x]), True),
    "keyword": (lambda x: mx.clip(mx.ones(1), a_min=x, a_max=None), True),
    "compiled": (mx.compile(lambda x: x), True),
    "read": (np.array, True),
    "saved": (lambda x: mx.savez(io.BytesIO(), x=x), True),
    "evaluated": (mx.eval, False),
    "described": (lambda x: (x.shape, x.nbytes, len(x)), False),
    "looked at": (lambda x: pa.snapshot(), False),
}


@pytest.mark.parametrize(("use", "counts"), USES.values(), ids=USES)
def test_what_counts_as_a_use(use, counts):
    with watching(stacks=True):
        life = probe.life(x := mx.ones(1))
        mx.eval(mx.ones(1))
        use(x)
        assert (life.used > life.born, life.died) == (counts, 0)
        del x
        assert life.died == probe.counters()[1] + 1


def test_it_is_armed_only_while_something_needs_it():
    x, before = pa.Array([1]), probe.counters()
    mx.exp(mx.ones(1))
    assert not probe.is_armed() and probe.counters() == before
    with pa.scope():
        with watching():
            assert probe.is_armed()
        assert probe.is_armed()
    assert not probe.is_armed() and x.valid


def test_a_record_keeps_no_code_alive_once_its_array_is_gone():
    namespace = {"mx": mx}
    exec("def make(): return mx.ones(1)", namespace)
    code = weakref.ref(namespace["make"].__code__)
    with watching(stacks=True):
        array = namespace.pop("make")()
        mx.ones(1)
        gc.collect()
        assert code()
        del array
        for _ in range(2048):  # The origins of nodes are tidied in batches.
            mx.ones(1)
        assert code() is None


def test_a_subclass_that_runs_code_as_it_dies_is_not_brought_back():
    swept = []

    class Noisy(pa.Array):
        pass

    array = Noisy([1])
    array.member = type("Member", (), {"__del__": lambda _: swept.append(pa.sweep())})()
    del array
    assert [result.freed for result in swept] == [()]


@pytest.mark.skipif(ON_GPU, reason="a forked child cannot use its parent's GPU")
def test_a_forked_child_has_its_own_scopes_and_no_other_threads():
    result = run_code(
        """
        import os, threading, warnings, mlx.core as mx, pyarray as pa
        from pyarray._cpython.locking import lock
        from pyarray._probe import probe

        warnings.simplefilter("ignore", DeprecationWarning)
        inside, done = threading.Event(), threading.Event()

        def work():
            with pa.scope(include_untracked=True), lock:
                inside.set()
                done.wait()

        (thread := threading.Thread(target=work)).start()
        inside.wait()
        with pa.scope(include_untracked=True):
            if not (child := os.fork()):
                pa.pin(made := [mx.ones(1)])
                scopes = len(probe.open_scopes())
            else:
                os.waitpid(child, 0)
                done.set()
        if not child:
            print(scopes, probe.is_armed(), flush=True)
            os._exit(0)
        """,
        timeout=60,
    )
    assert result.stdout == "1 False\n"


def test_an_mlx_that_the_probe_cannot_see_into_is_refused():
    result = run_code(
        """
        import mlx.core as mx, pyarray as pa
        older = mx.ones(1)
        mx.negative = lambda x: older
        for _ in range(2):
            try:
                with pa.scope():
                    print("ran")
            except pa.PyArrayError as error:
                print(error)
        """
    )
    assert result.stdout.count("an array made by a function goes unseen") == 2


@pytest.mark.parametrize("stacks", [False, True])
def test_memory_stays_bounded(stacks):
    x, tracked = mx.ones(1), pa.Array([1.0])
    with watching(stacks), pa.scope(include_untracked=True):
        before = sys.getallocatedblocks()
        for _ in range(100_000):
            x + x
            tracked + tracked
        assert sys.getallocatedblocks() - before < 1000


@pytest.mark.parametrize(
    "start", ["mx.compile(work)(mx.ones(1))", "ThreadPoolExecutor().submit(work).result()"]
)
def test_the_first_scope_can_be_anywhere(start):
    result = run_code(
        f"""
        from concurrent.futures import ThreadPoolExecutor
        import mlx.core as mx, pyarray as pa

        def work(x=None):
            with pa.scope(include_untracked=True) as scope:
                made = mx.ones(1)
            print(len(scope.result.freed + scope.result.skipped))
            return x

        {start}
        """
    )
    assert (result.stdout, result.stderr) == ("1\n", "")
