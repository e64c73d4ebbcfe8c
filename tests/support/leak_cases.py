"""Steps that grow, each with its fix.

A case takes `fixed` and returns its step. `# here` marks the line that a finding should cite.
"""

import asyncio
import collections
import contextlib
import contextvars
import ctypes
import functools
import io
import itertools
import logging
import queue
import sys
import threading
import traceback
import types
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from support.memory import ready

CASES = {}
RECORDED_STEPS = 24
cleanup = contextlib.ExitStack()


def case(kind, holder):
    def register(function):
        CASES[function.__name__] = function, kind, holder
        return function

    return register


def roomy_cache():
    cleanup.callback(mx.set_cache_limit, mx.set_cache_limit(1 << 30))


@case("buffer_cache", None)
def longer_spectrograms(fixed):
    roomy_cache()
    lengths = itertools.count(100_000, 20_000)

    def step():
        length = next(lengths)
        mx.arange(1 << 19 if fixed else length).cumsum().max().item()  # here

    return step


@case("buffer_cache", None)
def attention_over_a_longer_context(fixed):
    roomy_cache()
    if fixed:
        mx.set_cache_limit(8 << 20)
    sizes = itertools.count(300, 20)

    def step():
        q = mx.ones((next(sizes), 4))
        mx.softmax(q @ q.T).sum().item()  # here

    return step


@case("buffer_cache", None)
def voices_that_are_swapped(fixed):
    roomy_cache()
    loaded, widths = types.SimpleNamespace(voice=None), iter(range(900, 0, -31))

    def step():
        loaded.voice, width = None, next(widths)
        if fixed:
            mx.clear_cache()
        loaded.voice = ready(nn.Sequential(*(nn.Linear(width, 256) for _ in range(3))))  # here

    return step


@case("pending_graph", "meter.average")
def moving_average_updated_in_place(fixed):
    meter = types.SimpleNamespace(average=ready(mx.zeros(4)))

    def step():
        meter.average += ready(mx.random.uniform(shape=(4,)))  # here
        mx.eval(meter.average if fixed else None)

    return step


@case("pending_graph", "norm")
def batch_norm_statistics(fixed):
    norm = nn.BatchNorm(64)

    def step():
        result = norm(mx.random.normal((1024, 64)))  # here
        mx.eval(result, norm.state if fixed else None)

    return step


@case("pending_graph", "scores[*]")
def lazy_scores_in_a_list(fixed):
    scores = []

    def step():
        score = ready(mx.random.normal((256, 256))).max()  # here
        scores.append(score.item() if fixed else score)

    return step


@case("pending_graph", "mx.random.state")
def layers_built_in_each_step(fixed):
    trained, tables = ready(mx.ones((4, 4))), []

    def step():
        tables[:] = [nn.Embedding(4, 4) for _ in range(20)]  # here
        for table in tables:
            table.weight = trained
        mx.eval(tables[0](mx.array([1])), mx.random.state if fixed else None)

    return step


@case("compile_retrace", "forward")
def ragged_batches(fixed):
    mix, rows = ready(mx.eye(4)), itertools.count(1)

    @mx.compile
    def forward(x):
        return functools.reduce(mx.matmul, [mix] * 150, x)

    def step():
        batch = mx.ones((next(rows), 4))
        if fixed:
            batch = mx.pad(batch, ((0, 64 - len(batch)), (0, 0)))
        mx.eval(forward(batch))  # here

    return step


@case("compile_retrace", "agent.act")
def a_label_passed_to_a_compiled_method(fixed):
    class Agent:
        def __init__(self):
            self.act = mx.compile(self.policy)

        def policy(self, x, episode):
            for _ in range(150):
                x = x @ x
            return x

    agent, episodes = Agent(), itertools.count()

    def step():
        mx.eval(agent.act(mx.eye(2), None if fixed else f"run {next(episodes)}"))  # here

    return step


@case("compile_retrace", "lookup")
def a_table_built_in_the_trace(fixed):
    seeds = itertools.count()

    def table(seed):
        return mx.array(np.full((256, 256), seed, np.float32))

    def body(i, source):
        return (source if fixed else table(source))[i]

    lookup = mx.compile(body)

    def step():
        mx.eval(lookup(mx.array(0), table(next(seeds)) if fixed else next(seeds)))  # here

    return step


@case("compile_capture", "project")
def weights_reloaded_behind_a_closure(fixed):
    weights, rows = {}, itertools.count(1)
    project = mx.compile(lambda x: x @ weights["w"], inputs=weights if fixed else None)

    def step():
        weights["w"] = ready(mx.random.normal((256, 256)))
        mx.eval(project(mx.ones((1 if fixed else next(rows), 256))))  # here

    return step


@case("compile_capture", "served[*]")
def a_compiled_closure_for_each_checkpoint(fixed):
    layer, served = nn.Linear(256, 256, bias=False), []

    def step():
        layer.weight = ready(mx.random.normal((256, 256)))
        serve = mx.compile(lambda x: layer(x), inputs=layer.state if fixed else None)
        mx.eval(serve(mx.ones(256)))  # here
        served[:] = [serve] if fixed else [*served, serve]

    return step


@case("oversized_view", "top[*].ids")
def the_head_of_a_ranking(fixed):
    Hit, top = collections.namedtuple("Hit", "ids"), collections.deque()

    def step():
        ids = mx.argsort(mx.random.uniform(shape=(50_000,)))[:5]  # here
        top.append(Hit(ready(mx.contiguous(ids) if fixed else ids)))

    return step


@case("oversized_view", "heads[*]")
def one_part_of_a_split(fixed):
    heads = {}

    def step():
        first = mx.random.normal((64, 1024)).split(64)[0]  # here
        heads[len(heads), "q"] = ready(mx.array(first) if fixed else first)

    return step


@case("dtype_promotion", "experts[*].weight")
def experts_updated_with_float32_noise(fixed):
    experts = [nn.Linear(256, 256, bias=False) for _ in range(40)]
    for expert in experts:
        expert.set_dtype(mx.float16)
    mx.eval(experts)
    turns = itertools.count()

    def step():
        noise = mx.random.normal((256,), mx.float16 if fixed else mx.float32)
        expert = experts[next(turns)]
        expert.weight = expert.weight + noise  # here
        mx.eval(expert)

    return step


@case("dtype_promotion", "tiles[*]")
def image_tiles_halved_by_true_division(fixed):
    tiles = ready({(i, 0): mx.ones((256, 256), mx.uint8) + i for i in range(30)})
    turns = itertools.cycle(list(tiles))

    def step():
        key = next(turns)
        tiles[key] = ready(tiles[key] // 2 if fixed else tiles[key] / 2)  # here

    return step


@case("reference_cycle", "Request.logits")
def a_callback_bound_to_its_owner(fixed):
    class Request:
        def __init__(self):
            self.logits = mx.random.normal((256, 256))  # here
            self.on_done = weakref.WeakMethod(self.finish) if fixed else self.finish

        def finish(self):
            mx.eval(self.logits)

    return lambda: Request().finish()


@case("reference_cycle", "attempt() -> batch")
def an_error_saved_in_its_own_frame(fixed):
    def attempt():
        batch = ready(mx.random.normal((256, 256)))  # here
        try:
            raise TimeoutError(batch.shape)
        except TimeoutError as error:
            last = str(error) if fixed else error
        return last is None

    return attempt


@case("reference_cycle", "Trainer.batch")
def a_cycle_through_a_gradient_function(fixed):
    class Trainer:
        def __init__(self):
            self.batch = ready(mx.random.normal((256, 256)))  # here
            owner = weakref.proxy(self) if fixed else self
            self.gradient = mx.grad(lambda w: (owner.batch * w).sum())

    def step():
        trainer = Trainer()
        trainer.gradient(mx.array(1.0)).item()

    return step


@case("held_exception", "decode() -> pixels")
def failed_futures(fixed):
    results = {}

    def decode():
        pixels = ready(mx.random.normal((256, 256)))  # here
        return 1 / (pixels.ndim - 2)

    def step():
        results[f"job-{len(results)}"] = future = Future()
        try:
            decode()
        except ZeroDivisionError as error:
            if fixed:
                traceback.clear_frames(error.__traceback__)
            future.set_exception(error)

    return step


@case("held_exception", "check() -> grads")
def log_records_with_tracebacks(fixed):
    class Keeper(logging.Handler):
        def emit(self, record):
            self.kept.append(self.format(record) if fixed else record)

    logger, handler = logging.Logger("training"), Keeper()
    handler.kept = []
    logger.addHandler(handler)

    def check():
        grads = ready(mx.random.normal((256, 256)))  # here
        raise FloatingPointError(grads.dtype)

    def step():
        try:
            check()
        except FloatingPointError:
            logger.exception("skipped a batch")

    return step


@case("suspended_frame", "transcribe() -> audio")
def tasks_that_wait_for_ever(fixed):
    loop, tasks = cleanup.enter_context(asyncio.Runner()), set()

    async def transcribe():
        audio = ready(mx.random.normal((65536,)))  # here
        await asyncio.Event().wait()
        return audio

    async def accept():
        tasks.add(task := asyncio.create_task(transcribe()))
        await asyncio.sleep(0)
        if fixed:
            task.cancel()
            await asyncio.wait([task])
            tasks.discard(task)

    return lambda: loop.run(accept())


@case("suspended_frame", "scratch() -> space")
def context_managers_that_are_never_left(fixed):
    opened = cleanup.enter_context(contextlib.ExitStack())

    @contextlib.contextmanager
    def scratch():
        space = ready(mx.random.normal((65536,)))  # here
        yield space.size

    def step():
        opened.enter_context(scratch())
        if fixed:
            opened.close()

    return step


@case("numpy_view", "packets[*]")
def memoryview_headers(fixed):
    packets = []

    def step():
        header = memoryview(mx.random.randint(0, 9, (65536,)))[:4]  # here
        packets.append(bytes(header) if fixed else header)

    return step


@case("numpy_view", "corners[*]")
def dlpack_corners(fixed):
    corners = {}

    def step():
        corner = np.from_dlpack(mx.random.normal((256, 256)), device="cpu")[:2, :2]
        corners[len(corners)] = np.array(corner) if fixed else corner

    return step


@case("idle_thread", "watch() -> frame")
def a_watchdog_for_each_camera(fixed):
    stop = threading.Event()

    def watch(inbox):
        frame = inbox.get()
        frame = frame.shape if fixed else frame
        inbox.task_done()
        stop.wait()

    def step():
        inbox = queue.Queue()
        thread = threading.Thread(target=watch, args=(inbox,), name=f"camera {id(inbox):x}")
        thread.start()
        cleanup.callback(lambda: (stop.set(), thread.join()))
        inbox.put(ready(mx.random.normal((256, 256))))  # here
        inbox.join()

    return step


@case("idle_thread", "workspace")
def thread_local_workspaces(fixed):
    local = threading.local()

    def job(array):
        local.workspace = None if fixed else array

    def step():
        pool = cleanup.enter_context(ThreadPoolExecutor(1))
        array = ready(mx.random.normal((256, 256)))  # here
        pool.submit(job, array).result()

    return step


def notebook():
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    config = Config({"HistoryManager": {"enabled": False}})
    cleanup.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
    shell = InteractiveShell.instance(config=config, user_module=types.ModuleType("cells"))
    cleanup.callback(InteractiveShell.clear_instance)
    cleanup.callback(shell.reset)

    def run(cell):
        with contextlib.redirect_stdout(io.StringIO()):
            shell.run_cell(cell, store_history=True).raise_error()

    run("import mlx.core as mx, mlx.nn as nn")
    return run


@case("notebook_history", "Out[*].weight")
def a_cell_that_shows_a_layer(fixed):
    run = notebook()
    return lambda: run("layer = nn.Linear(256, 256, False); mx.eval(layer); layer" + ";" * fixed)


@case("notebook_history", "Out[*]['sample']")
def a_cell_that_shows_a_dict(fixed):
    run = notebook()
    cell = "dict(sample=mx.random.normal((256, 256)))"
    return lambda: run(f"print({cell})" if fixed else cell)


@case("growing_container", "rotary")
def a_memoized_table_for_each_length(fixed):
    lengths = itertools.count()

    @functools.lru_cache(maxsize=2 if fixed else None)
    def rotary(length):
        return ready(mx.arange(65536) + length)  # here

    return lambda: rotary(next(lengths))


@case("growing_container", "beam[*].parent...parent.scores")
def a_linked_list_of_hypotheses(fixed):
    beam = [None]

    def step():
        scores = ready(mx.random.normal((65536,)))  # here
        beam[0] = types.SimpleNamespace(scores=scores, parent=None if fixed else beam[0])

    return step


@case("growing_container", "trie[*]...[*]['value']")
def a_trie_of_prompts_of_many_lengths(fixed):
    trie, turns = {}, itertools.count()

    def step():
        if fixed:
            trie.clear()
        node, turn = trie, next(turns)
        for token in range(turn, turn + 5 + 7 * turn % 60):
            node = node.setdefault(token, {})
        node["value"] = ready(mx.random.normal((65536,)))  # here

    return step


@case("growing_container", "Registry.seen[*]")
def a_class_attribute_every_fifth_step(fixed):
    class Registry:
        seen = collections.deque(maxlen=1 if fixed else None)  # noqa: RUF012

    turns = itertools.count()

    def step():
        if next(turns) % 5 == 0:
            Registry.seen.append(ready(mx.random.normal((512, 512))))  # here

    return step


@case("growing_container", "tokens[*]")
def many_tiny_buffers(fixed):
    tokens = []

    def step():
        new = [mx.array(i) for i in range(30)]  # here
        tokens.extend([token.item() for token in new] if fixed else new)

    return step


@case("growing_container", ".history[*]")
def a_list_that_changes_hands(fixed):
    game = types.SimpleNamespace(playing=types.SimpleNamespace(history=[]), waiting=None)

    def step():
        game.playing, game.waiting = game.waiting, game.playing
        (game.playing or game.waiting).history.append(ready(mx.random.normal((65536,))))  # here
        del (game.playing or game.waiting).history[: -1 if fixed else 0]

    return step


@case("growing_container", "store['frames']")
def one_array_that_is_concatenated(fixed):
    store = {"frames": mx.zeros((0, 65536))}

    def step():
        earlier = store["frames"][-1:] if fixed else store["frames"]
        store["frames"] = ready(mx.concatenate([earlier, mx.ones((1, 65536))]))  # here
        mx.synchronize()
        mx.clear_cache()  # On a GPU the old buffers would be the larger growth.

    return step


@case("growing_container", "speakers")
def a_dict_with_word_keys(fixed):
    speakers, names = {}, map("".join, itertools.permutations("abcde"))

    def step():
        speakers["last" if fixed else next(names)] = ready(mx.random.normal((65536,)))  # here

    return step


@case("growing_container", "trail")
def a_list_inside_one_generator(fixed):
    def sampler():
        trail = []
        while True:
            trail.append(ready(mx.random.normal((65536,))))  # here
            del trail[: -1 if fixed else 0]
            yield

    steps = sampler()
    return lambda: next(steps)


@case("growing_container", "trail.get()[*]")
def a_context_variable(fixed):
    trail = contextvars.ContextVar("trail", default=())
    cleanup.callback(trail.set, ())

    def step():
        array = ready(mx.random.normal((65536,)))  # here
        trail.set((array,) if fixed else (*trail.get(), array))

    return step


@case("growing_container", "readers[*]")
def iterators_over_arrays(fixed):
    readers = []

    def step():
        rows = iter(ready(mx.random.normal((2, 65536))))
        readers.append(next(rows).shape if fixed else rows)

    return step


def leak_in_c(obj):
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(obj))
    cleanup.callback(ctypes.pythonapi.Py_DecRef, ctypes.c_void_p(id(obj)))


@case("unexplained", "C code")
def an_extension_that_keeps_its_argument(fixed):
    def step():
        array = ready(mx.random.normal((65536,)))  # here
        leak_in_c(None if fixed else array)

    return step


@case("unexplained", None)
def an_extension_that_keeps_a_buffer(fixed):
    def step():
        rows = iter(ready(mx.random.normal((1, 65536))))
        leak_in_c(None if fixed else rows)

    return step
