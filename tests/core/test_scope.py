import asyncio
import collections
import contextlib
import contextvars
import dataclasses
import gc
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import pytest
from support.memory import MIB, about, active, has_data, megabyte, plain_megabyte
from support.threads import on_thread, paused_thread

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
    with pytest.raises(TypeError, match=r"Write @pa\.scoped, or"):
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
            ours = make()
        assert (has_data(theirs), has_data(ours)) == (True, False)
        assert scope.result.skipped == ()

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
                made.append(make())

    callers = [make() for _ in stream()]
    assert (has_data(callers[0]), has_data(made[0])) == (True, False)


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
        ours = make()
    assert (has_data(theirs[0]), has_data(ours), scope.result.skipped) == (True, False, ())


def test_scopes_on_several_threads_each_free_their_own(kind):
    make, options = kind
    everyone, made = threading.Barrier(3, timeout=30), {}

    def request(name):
        with pa.scope(**options) as scope:
            everyone.wait()
            made[name] = [make() for _ in range(name)]
            everyone.wait()
        return len(scope.result.freed), scope.result.skipped

    with ThreadPoolExecutor(2) as pool:
        results = pool.map(request, [1, 2])
        everyone.wait()
        unscoped = make()
        everyone.wait()
        assert list(results) == [(1, ()), (2, ())]
    assert has_data(unscoped) and not any(map(has_data, made[1] + made[2]))


def test_overlapping_requests_each_free_their_own_across_awaits(kind):
    make, options = kind
    history = []

    async def step():
        history.append(make())
        await asyncio.sleep(0)

    @contextlib.asynccontextmanager
    async def middleware():
        with pa.scope(**options) as scope:
            yield scope

    async def request(steps):
        async with middleware() as scope:
            first = make()
            for _ in range(steps):
                await step()
            assert has_data(first)
        return len(scope.result.freed)

    async def main():
        return await asyncio.gather(*map(request, [3, 1, 2]))

    assert asyncio.run(main()) == [4, 2, 3]
    assert not any(map(has_data, history))


def test_what_a_cancelled_task_makes_as_it_unwinds_is_its_scopes(kind):
    make, options = kind
    made = []

    async def wait():
        try:
            await asyncio.Event().wait()
        finally:
            made.append(make())

    async def request():
        with pa.scope(**options):
            await wait()

    async def main():
        task = asyncio.create_task(request())
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    assert [has_data(a) for a in made] == [False]


def test_a_scope_around_an_event_loop_owns_what_its_tasks_make(kind):
    make, options = kind

    async def main():
        with pa.scope(**options) as inner:
            return inner.keep(make()), await asyncio.create_task(child())

    async def child():
        return make()

    with pa.scope(**options):
        made = asyncio.run(main())
        assert all(map(has_data, made))
    assert not any(map(has_data, made))


def test_a_task_that_starts_at_once_is_not_its_parents(kind):
    """As asyncio's eager tasks do, and those of a loop that is itself a generator."""
    make, options = kind
    made = {}

    async def child():
        made["child"] = make()

    def start(coroutine):
        with contextlib.suppress(StopIteration):
            coroutine.send(None)
        yield

    async def parent():
        with pa.scope(**options):
            next(start(child()))
            made["parent"] = contextvars.copy_context().run(make)

    next(start(parent()))
    assert (has_data(made["child"]), has_data(made["parent"])) == (True, False)


def test_a_generators_scope_follows_it_to_another_thread(kind):
    make, options = kind
    made = []

    def stream():
        with pa.scope(**options):
            pause = yield
            made.append(make())
            pause()
            yield

    next(steps := stream())
    with paused_thread(steps.send):
        ours = make()
    steps.close()
    assert (has_data(ours), has_data(made[0])) == (True, False)


def test_what_an_abandoned_generator_kept_does_not_go_to_an_unrelated_scope(kind):
    make, options = kind

    def stream():
        with pa.scope(**options) as scope:
            yield scope.keep(make())

    kept = next(steps := stream())
    with pa.scope(**options):
        del steps
    assert has_data(kept)


def test_a_scope_says_what_plain_arrays_it_left():
    layer, cache = nn.Linear(2, 3), []
    with pa.pinned(cache), pa.scope() as scope:
        output, kept = layer(pa.Array([1.0, 2.0])), scope.keep(mx.ones(4))
        cache.append(mx.ones(5))
    (left,) = scope.result.skipped
    assert left.shape == (3,) and "include_untracked=True" in repr(scope.result)
    assert has_data(output) and has_data(kept)


@dataclasses.dataclass
class Output:
    logits: object


@pytest.mark.parametrize(
    "through",
    [
        lambda keep, a: keep(Output(a)).logits,
        lambda keep, a: keep(collections.deque([a])),
        lambda keep, a: keep(lambda: a),
        lambda keep, a: list(keep(output.logits for output in [Output(a)])),
        lambda keep, a: next(keep(iter([a]))),
    ],
)
def test_keeping_a_holder_made_for_the_call_keeps_its_arrays(kind, through):
    make, options = kind
    with pa.scope(**options) as scope:
        through(scope.keep, a := make())
    assert has_data(a)


@pytest.mark.parametrize("size", [10, 30_000])
def test_a_pin_protects_what_lies_behind_a_data_set(size):
    """A large walk is cut short for arrays that prove private, which these must not."""
    data = [[i] for i in range(size)]
    trainer = types.SimpleNamespace(data=data)
    with pa.pinned(trainer), pa.scope(include_untracked=True):
        direct, nested, private = mx.ones(1), {"x": [mx.ones(1)]}, {"x": (mx.ones(1),)}
        data[size // 2].append(direct)
        data[size // 3].append(nested)
        pa.pin(pinned := [mx.ones(1)])
    survived = map(has_data, (direct, nested["x"][0], pinned[0], private["x"][0]))
    assert list(survived) == [True, True, True, False]


def test_locals_stays_as_it_was_taken():
    def train(rate=0.1):
        settings = locals()
        with pa.scope():
            x = pa.from_values([rate])
        pa.snapshot()
        with pytest.raises(pa.FreedArrayError):
            x + 1
        return list(settings)

    assert train() == ["rate"]
