"""Each fix that a finding gives is followed to the letter, and the finding goes.

A program takes the words of the fix to follow, or None, and returns its step.
"""

import asyncio
import collections
import gc
import itertools
import queue
import re
import threading
import types
import weakref

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from support.leak_cases import cleanup, leak_in_c, notebook, roomy_cache
from support.memory import MIB, ready

import pyarray as pa

pytestmark = pytest.mark.filterwarnings("ignore:Attempting to work in a virtualenv")
PROGRAMS = []
# What a fix may say beside its steps: the words that join them, and its reason.
FILLER = re.compile(r"\b(or|else|and)\b|[,;:()]|\s")
REASONS = {
    "compile_capture": "each trace keeps its own",
    "dtype_promotion": "one float32 array promotes the result",
    "held_exception": "its traceback holds every frame's variables",
    "numpy_view": "a view holds the whole MLX buffer",
}


def fixed_by(kind, *steps, lead=""):
    """`lead` is what the fix says before its steps, which applies to each."""

    def register(program):
        PROGRAMS.append(types.SimpleNamespace(build=program, kind=kind, steps=steps, lead=lead))
        return program

    return register


def block():
    return ready(mx.random.normal((256, 256)))


@fixed_by(
    "buffer_cache",
    "allocate once at the full size and write into it",
    "pad to a few sizes",
    "call mx.clear_cache() after each request",
    "mx.set_cache_limit()",
)
def a_transcript_that_is_concatenated(fix):
    roomy_cache()
    lengths, whole = itertools.count(100_000, 20_000), ready(mx.zeros(MIB))
    if fix == "mx.set_cache_limit()":
        mx.set_cache_limit(8 * MIB)

    def step():
        length = next(lengths)
        if fix == "allocate once at the full size and write into it":
            whole[:length] = 1
            mx.eval(whole)
        else:
            padded = -(-length // MIB) * MIB if fix == "pad to a few sizes" else length
            mx.eval(mx.arange(padded))
        if fix == "call mx.clear_cache() after each request":
            mx.clear_cache()

    return step


@fixed_by("buffer_cache", "call mx.clear_cache() after you drop a model")
def models_that_are_swapped(fix):
    roomy_cache()
    rows, loaded = itertools.count(100, 37), types.SimpleNamespace(model=None)

    def step():
        loaded.model = None
        if fix:
            mx.clear_cache()
        loaded.model = ready(nn.Embedding(next(rows), 1024))

    return step


@fixed_by("pending_graph", "mx.eval(meter.total)", lead="evaluate it each step")
def a_running_total(fix):
    meter = types.SimpleNamespace(total=mx.array(0.0))

    def step():
        meter.total = meter.total + block().sum()
        eval(fix or "None", {"mx": mx, "meter": meter})

    return step


@fixed_by("pending_graph", "mx.eval(mx.random.state)", lead="evaluate it each step")
def layers_whose_first_weights_are_replaced(fix):
    def step():
        for _ in range(20):
            nn.Embedding(4, 4).weight = mx.ones((4, 4))
        ready(mx.arange(4))
        eval(fix or "None")

    return step


@fixed_by("compile_retrace", "pad its inputs to a few fixed shapes")
def ragged_inputs(fix):
    lengths, scale = itertools.count(1), mx.compile(lambda x: x @ x.T)
    return lambda: mx.eval(scale(mx.ones((64 if fix else next(lengths), 2))))


@fixed_by("compile_retrace", "pass changing numbers as arrays")
def a_changing_number(fix):
    numbers, fill = itertools.count(1), mx.compile(lambda value: mx.full(2, value))
    return lambda: mx.eval(fill(mx.array(next(numbers)) if fix else next(numbers)))


@fixed_by("compile_capture", "as arguments", "in inputs=", lead="pass the arrays that it reads")
def weights_behind_a_closure(fix):
    weights, rows = {}, itertools.cycle(range(1, 4) if fix else range(1, 100))
    project = mx.compile(
        lambda x, *given: x @ (given[0] if given else weights["w"]),
        inputs=weights if fix == "in inputs=" else None,
    )

    def step():
        weights["w"] = block()
        given = [weights["w"]] if fix == "as arguments" else []
        mx.eval(project(mx.ones((next(rows), 256)), *given))

    return step


@fixed_by(
    "oversized_view",
    "mx.contiguous() and mx.eval()",
    "pa.compact()",
    lead="copy and evaluate the part you keep, with",
)
def first_elements(fix):
    heads = []

    def step():
        head = block()[0, :4]
        heads.append(ready(mx.contiguous(head) if fix == "mx.contiguous() and mx.eval()" else head))
        if fix == "pa.compact()":
            pa.compact(heads)

    return step


@fixed_by("dtype_promotion", "cast the other operand to these arrays' dtype")
def halves_scaled_by_a_float32(fix):
    tiles, turns = [ready(block().astype(mx.float16)) for _ in range(30)], itertools.count()

    def step():
        scale, turn = mx.ones(256), next(turns)
        tiles[turn] = ready(tiles[turn] * (scale.astype(mx.float16) if fix else scale))

    return step


@fixed_by("reference_cycle", "a weakref", "gc.collect()", lead="break the cycle")
def an_object_that_refers_to_itself(fix):
    class Request:
        def __init__(self):
            self.logits, self.owner = block(), weakref.ref(self) if fix == "a weakref" else self

    def step():
        Request()
        if fix == "gc.collect()":
            gc.collect(1)

    return step


@fixed_by("reference_cycle", "a loop for a recursive closure", lead="break the cycle")
def a_recursive_closure(fix):
    def with_recursion():
        table = block()

        def depth(left):
            return depth(left - 1) if left else table.ndim

        return depth(3)

    def with_a_loop():
        table, left = block(), 3
        while left:
            left -= 1
        return table.ndim

    return with_a_loop if fix else with_recursion


@fixed_by("held_exception", "keep the error's text, not the exception")
def stored_errors(fix):
    errors = []

    def decode():
        pixels = block()
        raise ValueError(pixels.shape)

    def step():
        try:
            decode()
        except ValueError as error:
            errors.append(str(error) if fix else error)

    return step


@fixed_by("suspended_frame", "close() each generator")
def abandoned_generators(fix):
    streams = []

    def stream():
        state = block()
        yield from state.shape

    def step():
        streams.append(stream())
        next(streams[-1])
        if fix:
            streams[-1].close()

    return step


@fixed_by("suspended_frame", "cancel each task that is no longer wanted")
def abandoned_tasks(fix):
    loop, tasks = cleanup.enter_context(asyncio.Runner()), set()

    async def listen():
        audio = block()
        await asyncio.Event().wait()
        return audio

    async def accept():
        tasks.add(task := asyncio.create_task(listen()))
        task.add_done_callback(tasks.discard)
        await asyncio.sleep(0)
        if fix:
            task.cancel()
            await asyncio.wait([task])

    return lambda: loop.run(accept())


@fixed_by("numpy_view", ".copy()", "np.array()", lead="copy what you keep, with")
def numpy_corners(fix):
    corners, copy = [], {".copy()": np.ndarray.copy, "np.array()": np.array, None: np.asarray}[fix]
    return lambda: corners.append(copy(np.asarray(block())[:2, :2]))


@fixed_by(
    "idle_thread", "have the thread `del` its last job before it waits", "do each job in a function"
)
def waiting_workers(fix):
    stop = threading.Event()

    def handle(job):
        return job.shape

    def work(inbox):
        if fix == "do each job in a function":
            handle(inbox.get())
        else:
            job = inbox.get()
            if fix:
                del job
        inbox.task_done()
        stop.wait()

    def step():
        (thread := threading.Thread(target=work, args=[inbox := queue.Queue()])).start()
        cleanup.callback(lambda: (stop.set(), thread.join()))
        inbox.put(block())
        inbox.join()

    return step


@fixed_by(
    "notebook_history",
    "end the cell with `;`",
    "print the value",
    "`%release`",
    "`%reset -f out` drops the rest",
)
def shown_values(fix):
    run, value = notebook(), "mx.random.normal((256, 256))"
    run("%load_ext pyarray")
    cells = {
        None: [value],
        "end the cell with `;`": [f"{value};"],
        "print the value": [f"print({value})"],
        "`%release`": [value, "%release"],
        "`%reset -f out` drops the rest": [value, "%reset -f out"],
    }
    return lambda: [run(cell) for cell in cells[fix]]


@fixed_by("growing_container", "drop old entries", "bound it", "for a scalar, keep .item() instead")
def a_history_of_losses(fix):
    losses = collections.deque(maxlen=4 if fix == "bound it" else None)

    def step():
        new = ready([mx.array(i) + 1 for i in range(10)])
        losses.extend([loss.item() for loss in new] if fix and ".item()" in fix else new)
        while fix == "drop old entries" and len(losses) > 10:
            losses.popleft()

    return step


@fixed_by("unexplained", "look for an extension module that keeps the arrays it is given")
def an_extension_that_keeps_arrays(fix):
    return lambda: leak_in_c(None if fix else block())


@fixed_by("unexplained", "look for an extension or another framework that holds MLX buffers")
def an_extension_that_keeps_buffers(fix):
    return lambda: leak_in_c(None if fix else iter(block()))


def findings_of(program, fix):
    with cleanup:
        gc.collect(1)
        mx.clear_cache()
        mx.reset_peak_memory()
        with pa.record() as recording:
            step = program.build(fix)
            for _ in range(20):
                step()
    return recording.report.findings


def test_every_kind_has_a_program():
    assert {program.kind for program in PROGRAMS} == set(pa.LeakKind)


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.build.__name__)
def test_each_fix_removes_its_finding(program):
    (finding,) = findings_of(program, None)
    assert finding.kind == program.kind
    for step in program.steps:
        assert step in finding.fix
        assert findings_of(program, step) == [], step
    # No part of the fix is left that no program follows.
    untried = finding.fix.replace(REASONS.get(program.kind, ""), "")
    for other in (other for other in PROGRAMS if other.kind == program.kind):
        for words in (other.lead, *other.steps):
            untried = untried.replace(words, "")
    assert not FILLER.sub("", untried)
