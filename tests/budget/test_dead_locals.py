"""`chunk` leaves an array pending if only a variable holds it that is never read again."""

import re
import sys
import threading

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from support.memory import MIB, about, active, bits, dlpack_view, is_pending, peak_of, ready

import pyarray as pa
from pyarray._base.text import parse_bytes
from pyarray._cpython.liveness import is_read_again
from pyarray._probe import probe

pytestmark = [pytest.mark.interpreter, pytest.mark.native]


@pytest.fixture
def inputs():
    """Their product takes 4 MiB, and is exact in any order."""
    return ready([mx.arange(4096.0).reshape(1024, 4) % 7, mx.arange(4096.0).reshape(4, 1024) % 5])


def chunking(room=MIB, **options):
    mx.clear_cache()
    mx.reset_peak_memory()
    return pa.budget(active() + room, **{"chunk": True} | options)


def as_a_debugger(name):
    return probe.variables(sys._getframe(1))[name]


def test_the_budget_is_met_and_a_later_read_computes_the_array(inputs):
    x, w = inputs
    expected = bits([x @ w, (x @ w).max(1)])
    scores = x @ w
    best = scores.max(1)
    with chunking() as budget:
        mx.eval(best)
    assert mx.get_peak_memory() <= budget.bytes and is_pending(as_a_debugger("scores"))
    assert bits([as_a_debugger("scores"), best]) == expected


def test_random_numbers_and_siblings_are_the_same_when_read_later(inputs):
    def make():
        noise = mx.random.randint(0, 9, (1024, 4), key=mx.random.key(1))
        return mx.split((inputs[0] + noise) @ inputs[1], 2)[1] + 1

    expected, scores = bits(make()), make()
    best = scores.max(1)
    with chunking():
        mx.eval(best)
    assert is_pending(as_a_debugger("scores")) and bits(as_a_debugger("scores")) == expected


def test_two_such_variables_and_one_of_a_caller(inputs):
    def inner(shifted):
        doubled = shifted() * 2
        mx.eval(doubled.max(1))

    scores = inputs[0] @ inputs[1]
    plus_one = [scores + 1]
    with chunking() as budget:
        inner(plus_one.pop)
    assert mx.get_peak_memory() <= budget.bytes


@pytest.mark.once
def test_a_loop_keeps_within_the_advised_budget_and_has_no_finding(inputs):
    def perplexity():
        losses = []
        for step in range(12):
            hidden = inputs[0]
            for _ in range(40 * step):  # Its graph grows, as that of a longer text can.
                hidden = hidden + 0
            scores = hidden @ inputs[1]
            loss = mx.logsumexp(scores, 1)
            mx.eval(loss)
            losses.append(loss.sum().item())

    peak = peak_of(perplexity)
    assert peak.advice.startswith("pyarray run --chunk"), peak
    assert "results smaller" not in peak.advice
    with pa.record() as recording, chunking(peak.chunk_bytes - active()):
        perplexity()
    assert mx.get_peak_memory() <= peak.chunk_bytes < peak.bytes / 3
    assert recording.report.findings == recording.report.idle == []


def test_it_keeps_a_hidden_state_and_the_head_alive_and_not_the_model():
    model = ready(nn.Sequential(*(nn.Linear(256, 256) for _ in range(16)), nn.Linear(256, 16)))
    head, x = ready([mx.ones((16, 4096)), mx.ones((256, 256))])
    before = active()
    scores = model(x) @ head
    best = scores.max(1)
    with chunking(2 * MIB):
        mx.eval(best)
    del model
    assert is_pending(as_a_debugger("scores")) and before - active() == about(4 * MIB + (16 << 10))


def test_nothing_stays_pending_if_the_budget_does_not_need_it(inputs):
    scores = inputs[0] @ inputs[1]
    best = scores.max(1)
    with chunking(5 * MIB):
        mx.eval(best)
    assert not is_pending(as_a_debugger("scores"))


def test_a_soft_budget_does_it_too(inputs):
    scores = inputs[0] @ inputs[1]
    best = scores.max(1)
    with chunking(1, soft=True) as budget:
        mx.eval(best)
    assert mx.get_peak_memory() < budget.bytes + MIB


def test_fit_refuses_and_names_a_budget_that_chunk_meets(inputs):
    scores = inputs[0] @ inputs[1]
    best = scores.max(1)
    with pytest.raises(pa.MemoryBudgetError) as caught, chunking(chunk=False, fit=True):
        mx.eval(best)
    enough = parse_bytes(re.search(r"With `chunk`.* it would fit (.+?B)", str(caught.value))[1])
    del caught
    with pa.budget(enough, chunk=True):
        mx.eval(best)
    assert enough < MIB


def read_again(x, w):
    scores = x @ w
    mx.eval(scores.max(1))
    return scores[0]


def read_in_a_handler(x, w):
    scores = x @ w
    try:
        mx.eval(scores.max(1))
    except KeyError:
        print(scores)


def in_a_list_too(x, w):
    scores = x @ w
    others = [scores]
    mx.eval(scores.max(1))
    return others


def in_another_graph(x, w):
    scores = x @ w
    total = scores.sum()
    mx.eval(scores.max(1))
    return total


def in_a_closure(x, w):
    scores = x @ w
    mx.eval(scores.max(1))
    return lambda: scores


def passed_to_a_function_that_reads_it(x, w):
    def best_of(given):
        mx.eval(given.max(1))
        return given[0]

    scores = x @ w
    best_of(scores)


def on_another_thread(x, w):
    def hold(scores):
        made.set()
        done.wait()

    made, done, box = threading.Event(), threading.Event(), [x @ w]
    best = box[0].max(1)
    (thread := threading.Thread(target=lambda: hold(box.pop()))).start()
    made.wait()
    try:
        mx.eval(best)
    finally:
        done.set()
        thread.join()


def under(view_of):
    def case(x, w):
        view, scores = view_of(x), x[:1000] @ w
        mx.eval(scores.max(1))
        return view

    return case


def from_large_inputs(x, w):
    scores = LARGE.pop() @ mx.concatenate([w] * 256)
    mx.eval(scores.max(1))


LARGE = []
REFUSED = [read_again, read_in_a_handler, in_a_list_too, in_another_graph, in_a_closure]
REFUSED += [passed_to_a_function_that_reads_it, on_another_thread, from_large_inputs]
REFUSED += [under(lambda x: np.array(x, copy=False)), under(memoryview), under(dlpack_view)]


@pytest.mark.parametrize("case", REFUSED)
def test_any_other_case_is_refused_by_the_variables_name(case, inputs):
    LARGE[:] = [ready(mx.contiguous(mx.ones((1024, 1024))))]
    with pytest.raises(pa.MemoryBudgetError, match=r"`del` `(scores|others\[\*\])`"), chunking():
        case(*inputs)
    LARGE.clear()


def test_an_array_that_was_asked_for_is_made_and_nobody_is_told_to_delete_it(inputs):
    scores = inputs[0] @ inputs[1]
    with pytest.raises(pa.MemoryBudgetError) as caught, chunking():
        mx.eval(scores, scores.max(1))
    assert "`del`" not in str(caught.value)


LIVENESS = {
    "x = 1; ask()": False,
    "x = 1; ask(); return x": True,
    "x = 1; ask(); x = 2; return x": False,
    "x = 1; ask(); del x": False,
    "x = 1; ask(); x += 1": True,
    "x = y = 1; ask(); x, y = 3, 4; return x, y": False,
    "x = y = 1; ask(); y = 2; return x": True,
    "x = y = 1; ask(); return y, x": True,
    "x = 1; ask(); return locals()": True,
    "x = 1; ask(); return [i for i in range(3) if x]": True,
    "x = 1; ask()\nif len(''): return x": True,
    "x = 1; ask()\nif len(''): x = 2\nreturn x": True,
    "for i in 'a':\n x = 1; ask()": False,
    "for i in 'a':\n x = 1; y = x; ask()": False,
    "x = 1\nfor i in 'a':\n y = x; ask()": True,
    "for i in 'a':\n x = 1; ask()\nreturn x": True,
    "x = 1\ntry: ask(); x = 2\nfinally: str(x)": True,
    "x = 1\nif not len(''):\n ask(); return\nreturn x": False,
    "x = 1\nwith memoryview(b''):\n ask()": False,
    "x = 1; ask()\n" + "y = len('') or 2\n" * 200 + "while y: y = x - 1": True,
}


@pytest.mark.parametrize(("body", "expected"), LIVENESS.items(), ids=range(len(LIVENESS)))
def test_the_bytecode_says_whether_a_variable_is_read_again(body, expected):
    def ask():
        frame = sys._getframe(1)
        answers.append(is_read_again(frame.f_code, frame.f_lasti, "x"))

    answers, space = [], {"ask": ask}
    exec("def f():\n " + body.replace("\n", "\n "), space)
    space["f"]()
    assert answers == [expected] or "x" in space["f"].__code__.co_cellvars


@pytest.mark.once
def test_the_advised_budget_allows_for_a_last_batch_that_is_made_whole(inputs):
    def program():
        for rows in (1024, 64):
            scores = inputs[0][:rows] @ inputs[1]
            mx.eval(scores.max(1))
        ready(mx.arange(MIB // 8))

    peak = peak_of(program)
    with pa.budget(peak.chunk_bytes, chunk=True):
        assert peak_of(program).bytes <= peak.chunk_bytes < peak.bytes / 2


@pytest.mark.once
def test_no_budget_is_advised_from_a_few_of_many_sizes(inputs):
    def program():
        for rows in range(1024, 512, -64):
            scores = inputs[0][:rows] @ inputs[1]
            mx.eval(scores.max(1))

    assert peak_of(program).chunk_bytes is None


def test_offloaded_weights_can_be_its_inputs(inputs, tmp_path):
    mx.save_safetensors(path := str(tmp_path / "head.safetensors"), {"w": inputs[1]})
    expected = bits(inputs[0] @ inputs[1])
    with chunking(offload=True) as budget:
        scores = inputs[0] @ mx.load(path)["w"]
        mx.eval(scores.max(1))
    assert mx.get_peak_memory() <= budget.bytes and bits(as_a_debugger("scores")) == expected


@pytest.mark.once
def test_a_refusal_puts_no_key_into_a_redacted_recording(inputs, tmp_path):
    by_user = {"a secret": inputs[0] @ inputs[1]}
    recording = pa.record(path := tmp_path / "run.jsonl", redact=True)
    with recording, pytest.raises(pa.MemoryBudgetError, match="`del` `by_user"), chunking():
        mx.eval(by_user["a secret"].max(1))
    assert "by_user" in recording.report.refusal.advice and "secret" not in path.read_text()
