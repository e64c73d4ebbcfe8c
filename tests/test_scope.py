import asyncio
import contextlib
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import MIB, about, active, has_data, megabyte, on_thread, plain_megabyte

import pyarray as pa


def test_a_scope_frees_what_was_made_inside_and_nothing_older(kind):
    make, options = kind
    older, history = make(), []
    before = active()
    with pa.scope("request", **options) as scope:
        history.append(make())
        kept = scope.keep(make())
    assert active() - before == scope.result.released_bytes == about(MIB)
    assert (has_data(older), has_data(kept), has_data(history[0])) == (True, True, False)
    message = (
        r"(?s)scope 'request' ended at test_scope.py:\d+. It is held by history\[0\].*keep\(\)"
    )
    with pytest.raises(pa.FreedArrayError, match=message):
        history[0] + 1


def test_a_scope_cleans_up_after_an_error(kind):
    make, options = kind

    def fail():
        activations = make()
        raise KeyError(activations.size)

    before = active()
    with pytest.raises(KeyError) as held, pa.scope(**options):
        fail()
    assert (active() - before, held.value.args) == (about(0), (MIB // 4,))


def test_kept_and_pinned_arrays_pass_to_the_enclosing_scope(kind):
    make, options = kind
    with pa.scope(**options):
        with pa.scope(**options) as inner:
            kept, tree = inner.keep(make(), {})
            tree["late"], pinned = make(), make()
            pa.pin(pinned)
        pa.unpin(pinned)
        assert all(map(has_data, (kept, tree["late"], pinned)))
    assert not any(map(has_data, (kept, tree["late"], pinned)))


@pytest.mark.parametrize("generation", [0, 1, 2])
def test_collections_do_not_confuse_old_and_new(generation):
    older = plain_megabyte()
    with pa.scope(include_untracked=True):
        first = plain_megabyte()
        gc.collect(generation)
        second = plain_megabyte()
        with pa.scope(include_untracked=True):
            gc.collect(generation)
        assert has_data(first) and has_data(second)
    assert [has_data(a) for a in (older, first, second)] == [True, False, False]


def test_an_older_array_adopted_inside_is_not_the_scopes(kind):
    older = plain_megabyte()
    with pa.scope(**kind[1]):
        pa.track(older)
        new = pa.track(plain_megabyte())
    assert (older.valid, new.valid) == (True, False)


def test_logging_does_not_change_what_a_scope_frees(kind):
    class State:
        pass

    state = pa.track(State(), "state")
    with pa.scope(**kind[1]):
        state.new = plain_megabyte()
        pa.live_arrays()
    assert state.new.valid == (not kind[1])


def test_keep_does_not_hold_an_array():
    with pa.scope() as scope:
        before = active()
        scope.keep(megabyte())
        assert active() - before == about(0)


def test_misuse_is_explained():
    with pa.scope() as scope, pytest.raises(ValueError, match="already open"):
        scope.__enter__()
    with pytest.raises(ValueError, match="not open"):
        scope.keep(None)
    with pytest.raises(TypeError, match="no arguments"):
        pa.scoped("name")
    with pytest.raises(TypeError, match="a generator"):
        pa.scoped(lambda: (yield))


def test_what_a_scoped_function_returns_survives():
    temporaries = []

    def work():
        temporaries.append(megabyte())
        return {"result": megabyte()}

    async def work_later():
        await asyncio.sleep(0)
        return work()

    results = [pa.scoped(work)(), asyncio.run(pa.scoped(work_later)())]
    assert [result["result"].valid for result in results] == [True, True]
    assert [a.valid for a in temporaries] == [False, False]


def test_a_child_tasks_arrays_are_its_own(kind):
    make, options = kind

    async def child():
        return make()

    async def main():
        with pa.scope(**options) as scope:
            theirs = await asyncio.create_task(child())
            ours = pa.Array([1]) + 1
        assert (has_data(theirs), ours.valid) == (True, False)
        assert all("another task" in r.reason for r in scope.result.skipped)
        assert bool(scope.result.skipped) == bool(options)

    asyncio.run(main())


def test_a_scope_that_does_not_await_frees_plain_arrays_in_a_task():
    async def main():
        with pa.scope(include_untracked=True):
            a = plain_megabyte()
        return has_data(a)

    assert not asyncio.run(main())


def test_a_sweep_leaves_another_tasks_open_scope(kind):
    make, options = kind

    async def request(swept):
        with pa.scope():
            a = make()
            await swept.wait()
            return has_data(a)

    async def main():
        own, swept = make(), asyncio.Event()
        task = asyncio.create_task(request(swept))
        await asyncio.sleep(0)
        pa.sweep(**options)
        swept.set()
        return await task, has_data(own)

    assert asyncio.run(main()) == (True, False)


def test_a_callers_arrays_between_yields_are_not_the_generators(kind):
    make, options = kind
    made = []

    def stream():
        with pa.scope(**options):
            try:
                yield
            finally:
                made.append(pa.Array([1]) + 1)

    callers = [make() for _ in stream()]
    assert (has_data(callers[0]), made[0].valid) == (True, False)


def test_a_scope_between_a_generators_yields_works_as_usual(kind):
    make, options = kind

    def stream():
        for _ in range(2):
            with pa.scope(**options):
                a = make()
            yield a

    assert [has_data(a) for a in stream()] == [False, False]


def test_a_scope_can_be_wrapped_in_a_context_manager(kind):
    make, options = kind

    @contextlib.contextmanager
    def request():
        with pa.scope(**options):
            yield

    with request():
        a = make()
    with contextlib.ExitStack() as stack:
        stack.enter_context(pa.scope(**options))
        b = make()
    assert not has_data(a) and not has_data(b)


def test_a_short_lived_threads_arrays_are_its_own(kind):
    make, options = kind
    theirs = []
    with pa.scope(**options) as scope:
        on_thread(lambda: theirs.append(make()))
    assert has_data(theirs[0])
    assert [r.reason[:19] for r in scope.result.skipped] == ["thread 'worker' ran"] * len(options)


def test_a_pool_blocks_a_scope_only_if_it_ran():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with pa.scope(include_untracked=True):
            theirs = pool.submit(plain_megabyte).result()
        time.sleep(0.2)  # Until the worker is back in its queue.
        with pa.scope(include_untracked=True):
            ours = plain_megabyte()
    assert (has_data(theirs), has_data(ours)) == (True, False)


def test_a_thread_that_has_nothing_to_do_with_mlx_does_not_block_a_scope():
    stop, ticks = threading.Event(), []

    def heartbeat():
        while not stop.wait(0.001):
            ticks.append(time.time())

    thread = threading.Thread(target=heartbeat)
    thread.start()
    with pa.scope(include_untracked=True):
        a = plain_megabyte()
        on_thread(lambda: time.sleep(0.05))
        ticks.clear()
        while not ticks and thread.is_alive():
            time.sleep(0.001)
    stop.set()
    thread.join()
    assert ticks and not has_data(a)
    assert threading.getprofile() is None
