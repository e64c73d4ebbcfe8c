import functools
import gc
import itertools
import pickle
import queue
import sys
import threading
import types
import weakref

import mlx.core as mx
import numpy as np
import pytest
from support.memory import dlpack_view, has_data, megabyte, plain_megabyte
from support.processes import run_code
from support.threads import on_thread, paused_thread

import pyarray as pa
from pyarray._probe import probe

TRANSFORMS = {
    "grad": lambda f, x: mx.grad(lambda v: f(v).sum())(x),
    "vjp": lambda f, x: mx.vjp(f, [x], [x])[1][0],
    "jvp": lambda f, x: mx.jvp(f, [x], [x])[1][0],
    "checkpoint": lambda f, x: mx.grad(lambda v: mx.checkpoint(f)(v).sum())(x),
    "compile": lambda f, x: mx.compile(f)(x),
    "vmap": lambda f, x: mx.vmap(f)(x),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_nothing_is_freed_inside_a_transform(kind, transform):
    def careless(v):
        with pa.scope(**kind[1]) as scope:
            hidden = pa.track(v) * 3
        assert "transform" in scope.result.skipped[0].reason
        assert not pa.sweep(**kind[1]).freed
        for replace in (pa.free, lambda a: a.set(a * 0)):
            with pytest.raises(pa.PyArrayError, match="transform"):
                replace(hidden)
        return hidden * v

    x = mx.array([1.0, 2.0])
    assert transform(careless, x).tolist() == transform(lambda v: v * 3 * v, x).tolist()


class Exported:
    """Reads through C code that has the array's buffer, and that the collector sees as a holder."""

    def __init__(self, exporter):
        self.exporter = exporter

    def __getitem__(self, index):
        return np.frombuffer(self.exporter, np.float32)[index]


VIEWS = {
    "asarray": np.asarray,
    "slice": lambda a: np.asarray(a)[:4],
    "memoryview": memoryview,
    "frombuffer": lambda a: np.frombuffer(a, np.float32),
    "ndarray": lambda a: np.ndarray(a.shape, np.float32, buffer=a),
    "exporter": lambda a: Exported(pickle.PickleBuffer(a)),
}


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("view_of", VIEWS.values(), ids=VIEWS)
def test_nothing_is_freed_under_a_view(kind, view_of, frozen):
    make, options = kind
    try:
        with pa.scope(**options) as scope:
            a = make(7.0)
            view = view_of(a)
            if frozen:
                gc.collect()
                gc.freeze()
        assert "view" in scope.result.skipped[0].reason
        pa.sweep(**options)
        for replace in (pa.free, lambda a: pa.track(a).set(a * 0)):
            with pytest.raises(pa.PyArrayError, match="view"):
                replace(a)
        usurper = plain_megabyte(9.0)
        assert (view[0], usurper[0].item()) == (7, 9)
        del view
        pa.free(a)
        assert not a.valid
    finally:
        gc.unfreeze()


def test_one_refusal_means_that_free_frees_nothing():
    a, b = megabyte(), megabyte()
    view = np.asarray(b)
    with pytest.raises(pa.PyArrayError):
        pa.free(a, b)
    assert a.valid and view[0] == 1


def test_a_dlpack_view_outlives_the_array(kind):
    make, options = kind
    a = make(7.0)
    view = dlpack_view(a)
    pa.sweep(**options)
    usurper = plain_megabyte(9.0)
    assert (view[0], usurper[0].item()) == (7, 9)


def test_the_random_state_is_never_freed():
    mx.random.seed(1)
    expected = [mx.random.normal().item() for _ in range(2)]
    mx.random.seed(1)
    with pa.scope(include_untracked=True):
        first = mx.random.normal().item()
    swept = pa.sweep(include_untracked=True)
    with pytest.raises(pa.PyArrayError, match="random state"):
        pa.free(mx.random.state[0])
    assert any("random state" in array.reason for array in swept.skipped)
    assert [first, mx.random.normal().item()] == expected


def test_a_sweep_covers_finished_threads_but_not_running_ones(kind):
    make, options = kind
    theirs = []

    def work(pause):
        theirs.append(make())
        pause()

    with paused_thread(work):
        pa.sweep(**options)
        assert has_data(theirs[0])
    pa.sweep(**options)
    assert not has_data(theirs[0])


def test_an_array_in_another_threads_hands_is_not_freed(kind):
    make, options = kind
    a = make()

    def work(pause):
        mine = a
        pause()
        return mine

    with paused_thread(work):
        assert "thread" in pa.sweep(**options).skipped[0].reason
        with pytest.raises(pa.PyArrayError, match="thread"):
            pa.free(a)
    assert has_data(a)


def test_another_threads_gradient_is_right():
    class Model:
        pass

    model, gradients = pa.track(Model(), "model"), []

    def work(pause):
        def loss(tree):
            model.tree = tree
            pause()
            return (tree["w"] * 3).sum()

        gradients.append(mx.grad(loss)({"w": mx.ones(1)})["w"].tolist())

    with paused_thread(work):
        pa.sweep(include_untracked=True)
        with pytest.raises(pa.PyArrayError, match="thread 'worker'"):
            pa.free(model)
    assert gradients == [[3]]


def test_sweeping_arrays_that_a_thread_is_reading_never_crashes():
    run_code(
        """
        import queue, sys, threading
        import mlx.core as mx, numpy as np, pyarray as pa

        sys.setswitchinterval(1e-5)
        inbox, outcomes = queue.SimpleQueue(), []

        def read():
            for i in range(400):
                try:
                    got = inbox.get().tolist() if i % 2 else np.array(inbox.get())
                    outcomes.append(got[0] == got[-1] == i)
                except RuntimeError:
                    pass

        thread = threading.Thread(target=read)
        thread.start()
        for i in range(400):
            a = pa.from_values(np.full(20_000, i, np.int32))
            inbox.put(a)
            pa.sweep(include_untracked=i % 4 == 0)
        thread.join()
        assert outcomes and all(outcomes)
        """
    )


def test_finished_threads_leave_nothing_behind():
    def blocks_after(threads):
        for _ in range(threads):
            on_thread(lambda: pa.track(mx.array(1)))
        gc.collect()
        # Python's cache of attributes keeps a few hundred of the names that C code has looked up.
        getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
        return sys.getallocatedblocks()

    before = blocks_after(20)
    assert blocks_after(600) - before < 300


@pytest.mark.parametrize("traced", [False, True])
def test_reading_frames_neither_keeps_nor_changes_variables(traced):
    seen = queue.SimpleQueue()

    def tracer(frame, event, arg):
        if frame.f_code is work.__code__:
            pa.sweep(dry_run=True)
            return tracer

    def work():
        a, number = megabyte(), 7
        gone = weakref.ref(a)
        pa.sweep(dry_run=True)
        del a
        seen.put((gone(), number))

    previous = sys.gettrace()
    sys.settrace(tracer if traced else previous)
    try:
        work()
    finally:
        sys.settrace(previous)
    assert seen.get() == (None, 7)


def test_pyarray_makes_no_cycle_that_could_hold_an_array():
    a, state = megabyte(), [plain_megabyte()]
    hidden = np.ndarray(1, np.float32, buffer=a)
    with paused_thread(lambda pause: pause()):
        pa.sweep(dry_run=True)
        gc.collect()
        gc.disable()
        try:
            with pa.scope(include_untracked=True):
                state.append(plain_megabyte())
            pa.sweep(include_untracked=True)
            pa.live_arrays()
            assert (gc.collect(), hidden[0]) == (0, 1)
        finally:
            gc.enable()


def test_passing_an_array_down_neither_hides_a_view_nor_blocks_freeing():
    def inner(array):
        pa.free(array)

    def outer(array):
        inner(array)

    a = megabyte()
    view = np.ndarray(1, np.float32, buffer=a)
    with pytest.raises(pa.PyArrayError, match="view"):
        inner(a)
    del view
    outer(a)
    assert not a.valid


@pytest.mark.parametrize("depth", ["variable", "attribute"])
def test_an_array_in_another_threads_argument_tuple_is_not_freed(depth):
    """A call such as `np.array(*args)` borrows the tuple's reference and adds none."""
    a = megabyte()
    jobs = [(a,) if depth == "variable" else types.SimpleNamespace(args=(a,))]

    def work(pause):
        job = jobs.pop()
        pause()
        return job

    resting = (megabyte(),)
    with paused_thread(work):
        assert "thread" in pa.sweep().skipped[0].reason
    assert (a.valid, resting[0].valid) == (True, False)


def test_a_thread_that_runs_just_as_a_scope_opens_keeps_its_array():
    orders, made = queue.SimpleQueue(), queue.SimpleQueue()

    def work():
        while orders.get():
            made.put([plain_megabyte()])

    def switch(frame, event, arg):
        """Lets the other thread make an array at one moment of `__enter__`."""
        entering = frame.f_code.co_name == "__enter__"
        if entering and next(calls) == moment:
            orders.put(True)
            theirs.extend(made.get())

    (thread := threading.Thread(target=work, daemon=True)).start()
    survived = []
    for moment in range(12):  # noqa: B007
        calls, theirs, scope = itertools.count(), [], pa.scope(include_untracked=True)
        sys.setprofile(switch)
        with scope:
            sys.setprofile(None)
        survived += map(has_data, theirs)
    orders.put(False)
    thread.join()
    assert len(survived) >= 6 and all(survived)


def test_a_holder_that_dies_during_a_sweep_hides_no_view():
    a = megabyte()
    view, holders = np.ndarray(1, np.float32, buffer=a), [(a,)]

    def drop_the_holder(frame, event, arg):
        if event == "call" and frame.f_code is probe.call_on.__code__:
            holders.clear()

    with paused_thread(lambda pause: pause()):
        sys.setprofile(drop_the_holder)
        pa.sweep()
        sys.setprofile(None)
    assert (holders, a.valid, view[0]) == ([], True, 1)


def test_an_array_that_another_threads_call_only_borrows_is_not_freed():
    """No variable of that thread leads to the array: only the call itself can vouch for it."""
    pauses = []

    class SlowIndex:
        def __index__(self):
            while pauses:
                pauses.pop()()
            return 0

    def work(pause):
        pauses.append(pause)
        calls[0]()

    a = megabyte()
    calls = [functools.partial(pa.Array.__getitem__, a, SlowIndex())]
    with paused_thread(work):
        result = pa.sweep()
    assert a.valid and "another thread" in result.skipped[0].reason


def test_freeing_gives_a_thread_no_random_state():
    counts = []

    def work():
        before = len(pa.live_arrays())
        pa.free(mx.ones(1))
        counts.append(len(pa.live_arrays()) - before)

    on_thread(work)
    assert counts == [0]
