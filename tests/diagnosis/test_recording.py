"""What a recording sees of real programs, and that it leaves them as they are."""

import gc
import json
import os
import signal
import types
from collections import deque

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from support.memory import MIB, about, plain_megabyte, ready
from support.processes import ROOT, command, run_code

import pyarray as pa
from pyarray._inspection.sampler import Sampler
from pyarray.testing import assert_no_leaks


def recorded(program, *arguments):
    with pa.record() as recording:
        program(*arguments)
    return recording.report


def summary(report):
    return [(finding.kind, finding.holder.rpartition(" -> ")[2]) for finding in report.findings]


def test_a_program_gets_the_same_findings_every_time():
    def program():
        history, total = [], mx.array(0.0)
        for _ in range(40):
            history.append(plain_megabyte())
            total = total + history[-1].sum()

    first, *others = (recorded(program).findings for _ in range(4))
    assert len(first) == 2 and all(findings == first for findings in others)


@pytest.mark.interpreter
def test_it_uses_no_signal_tracer_or_thread():
    """An audit hook hears of each thread, however short its life."""
    code = """
        import gc, signal, sys, mlx.core as mx, pyarray as pa
        def state():
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            return handlers, sys.gettrace(), sys.getprofile(), gc.callbacks[:]
        started, before, total, history = [], state(), mx.array(0.0), []
        sys.addaudithook(lambda event, _: "_thread.start" in event and started.append(event))
        with pa.record() as recording:
            for _ in range(40):
                history.append(mx.arange(1 << 16))
                total = total + 1
                mx.eval(history)
                assert state() == before
        print(started, sorted(str(finding.kind) for finding in recording.report.findings))
        """
    assert run_code(code).stdout == "[] ['growing_container', 'pending_graph']\n"


def test_building_a_model_is_no_finding():
    with pa.record() as recording:
        layers = [nn.Linear(8, 8) for _ in range(300)]
    assert recording.report.findings == [] and layers


@pytest.mark.interpreter
def test_a_comprehensions_list_is_named_by_its_line_until_it_has_a_variable():
    def program():
        results = [plain_megabyte() for _ in range(20)]
        return len(results)

    line = program.__code__.co_firstlineno + 1
    (finding,) = recorded(program).findings
    assert finding.holder.endswith(f"test_recording.py:{line}>[*]")
    with pa.record() as recording:
        results = [plain_megabyte() for _ in range(20)]
    assert summary(recording.report) == [("growing_container", "results[*]")] and results


def test_chunks_that_are_joined_are_a_note():
    with pa.record() as recording:
        parts = [plain_megabyte() for _ in range(20)]
        mx.concatenate(parts)
    assert recording.report.findings == []
    assert "parts[*] grew by 20.0 MiB and is in use" in recording.report.notes[0]


@pytest.mark.parametrize("bound", [5, 19])
def test_a_bounded_cache_is_no_finding_once_it_has_evicted(bound):
    def program():
        cache = deque(maxlen=bound)
        for _ in range(21):
            cache.append(plain_megabyte())

    assert recorded(program).findings == []


def test_a_leak_that_main_lets_go_of_is_a_finding_unless_the_program_went_on():
    def main():
        history = []
        for _ in range(20):
            history.append(plain_megabyte())

    assert summary(recorded(main)) == [("growing_container", "history[*]")]
    assert recorded(lambda: (main(), plain_megabyte())).findings == []


def test_a_program_that_never_evaluates_is_looked_at_by_its_births():
    def keeps():
        kept = []
        for _ in range(60):
            kept.append(mx.array(np.ones(1 << 16, np.float32)))

    def chains():
        total = mx.array(0)
        for _ in range(5000):
            total = total + 1

    assert summary(recorded(keeps)) == [("growing_container", "kept[*]")]
    assert summary(recorded(chains)) == [("pending_graph", "total")]


def test_scalars_that_pile_up_are_found():
    losses = []

    def step():
        losses.append(mx.ones(4).sum())
        mx.eval(losses[-1])

    with pytest.raises(AssertionError, match=r"losses\[\*\].*Metal caps"):
        assert_no_leaks(step, steps=2000)
    losses.clear()
    assert summary(recorded(lambda: [step() for _ in range(300)])) == [
        ("growing_container", "losses[*]")
    ]


def test_a_small_growing_array_does_not_hide_the_buffer_cache_that_it_fills():
    def decode():
        rows = mx.zeros((0, 4096))
        for _ in range(100):
            rows = mx.concatenate([rows, mx.ones((1, 4096))])
            mx.eval(rows @ rows[0])

    limit = mx.set_cache_limit(1 << 30)
    try:
        mx.clear_cache()
        (finding,) = recorded(decode).findings
    finally:
        mx.set_cache_limit(limit)
        mx.clear_cache()
    assert (finding.kind, finding.bytes) == ("buffer_cache", pytest.approx(77 * MIB, rel=0.05))
    assert finding.site.endswith(f":{decode.__code__.co_firstlineno + 3}")


def test_a_compiled_function_under_another_transform_is_not_retraced():
    activation = mx.compile(lambda x: mx.tanh(x) * 2)
    mapped = mx.vmap(lambda a, b: a + b, in_axes=(0, None), out_axes=(0,))

    def program():
        for _ in range(40):
            x = mx.ones(2)
            mx.eval(mx.grad(lambda v: activation(v).sum())(x), mx.vjp(activation, [x], [x]))
            mx.eval(mapped(x, x))

    assert recorded(program).findings == []


def training():
    model, optimizer = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), optim.Adam(0.1)
    gradient = nn.value_and_grad(model, lambda x: model(x).sum())

    def step():
        mx.eval(x := mx.ones((1, 4)))
        optimizer.update(model, gradient(x)[1])

    return step, {"model": model, "optimizer": optimizer}


def caches_of(container):
    def build():
        caches = container({i: types.SimpleNamespace(values=mx.ones(4)) for i in range(3)})

        def step():
            mx.eval(mx.ones(1))
            for cache in caches.values() if isinstance(caches, dict) else caches:
                cache.values[0] = cache.values[1] + 1

        return step, {"caches": caches}

    return build


@pytest.mark.parametrize(
    "build",
    [
        training,
        *(caches_of(c) for c in (dict, lambda d: [*d.values()], lambda d: deque(d.values()))),
    ],
)
def test_the_fix_for_a_pending_graph_stops_it(build):
    def program(fix):
        space = {"mx": mx, "pa": pa}
        space["step"], holders = build()
        source = f"def main({', '.join(holders)}):\n for _ in range(30): step(); {fix}"
        exec(compile(source, __file__, "exec"), space)
        space["main"](*[holders.pop(name) for name in list(holders)])

    (finding,) = recorded(program, "pass").findings
    assert finding.kind == "pending_graph"
    assert recorded(program, finding.fix.partition(": ")[2]).findings == []


@pytest.mark.interpreter
def test_a_loop_variable_does_not_take_a_member_from_its_container():
    def program():
        caches = [types.SimpleNamespace(values=mx.ones(4)) for _ in range(3)]
        for _ in range(30):
            for cache in caches:
                cache.values = cache.values + 1
            mx.eval(mx.ones(1))

    assert summary(recorded(program)) == [("pending_graph", "caches[*].values")]


def test_an_error_from_the_programs_signal_handler_reaches_it(monkeypatch):
    def handler(*_):
        raise RuntimeError("preempted")

    earlier = signal.signal(signal.SIGUSR2, handler)
    try:
        with pa.record(), monkeypatch.context() as patch:
            patch.setattr(Sampler, "_read_graphs", lambda *_: signal.raise_signal(signal.SIGUSR2))
            with pytest.raises(RuntimeError, match="preempted"):
                plain_megabyte()
            assert gc.isenabled()
    finally:
        signal.signal(signal.SIGUSR2, earlier)


@pytest.mark.interpreter
def test_a_program_near_its_recursion_limit_goes_as_deep():
    def depth(level=0):
        try:
            mx.eval(mx.negative(x))
            return depth(level + 1)
        except RecursionError:
            return level

    x = mx.ones(1)
    unwatched = depth()
    with pa.record(), pa.scope(include_untracked=True):
        assert depth() == unwatched


def test_a_child_forked_during_a_sample_has_its_collector_and_is_noted():
    result = run_code(
        """
        import gc, os, threading, warnings, mlx.core as mx, pyarray as pa
        from pyarray._inspection.sampler import Sampler

        def fork():
            if not (child := os.fork()):
                pa.pin([])
                print(gc.isenabled(), flush=True)
                os._exit(0)
            os.waitpid(child, 0)

        def group_after_a_fork(*arguments):
            Sampler._read_graphs = group
            (thread := threading.Thread(target=fork)).start()
            thread.join()
            return group(*arguments)

        warnings.simplefilter("ignore", DeprecationWarning)
        with pa.record() as recording:
            group, Sampler._read_graphs = Sampler._read_graphs, group_after_a_fork
            mx.eval(mx.ones(1))
        print(recording.report.notes)
        """,
        timeout=60,
    )
    assert result.stdout.startswith("True\n") and "child processes" in result.stdout


def test_a_recording_never_goes_into_a_file_that_took_its_descriptor(tmp_path):
    with pa.record(tmp_path / "r.jsonl") as recording:
        number = recording._driver._writer._descriptor
        with open(tmp_path / "mine", "w") as mine:
            os.dup2(mine.fileno(), number)
        plain_megabyte()
    os.close(number)  # Still the program's to close.
    assert (tmp_path / "mine").read_text() == ""
    assert '"occasion":"end"' in (tmp_path / "r.jsonl").read_text()


@pytest.mark.once
def test_its_own_memory_stays_bounded(monkeypatch):
    from pyarray._recording import schedule

    monkeypatch.setattr(schedule, "_EARLY_SHARE", 10**9)  # As many samples as a day would bring.
    x = mx.ones(1)
    with pa.record() as recording:
        for _ in range(500):
            mx.eval(x)
    assert 200 < len(recording._driver.recording.samples) <= 400


def test_a_stored_recording_of_version_2_opens_whole():
    result = command("show", "--json", ROOT / "tests" / "samples" / "recording-2.jsonl")
    report = json.loads(result.stdout)
    assert [(f["kind"], f["holder"], f["site"]) for f in report["findings"]] == [
        ("growing_container", "history[*]", "job.py:5")
    ]
    assert report["at_exit"] == [
        {"holder": "history[*]", "arrays": 8, "bytes": about(8 * MIB), "site": "job.py:5"}
    ]


def test_a_stored_peak_opens_whole():
    result = command("show", "--json", ROOT / "tests" / "samples" / "recording-2-peak.jsonl")
    peak = json.loads(result.stdout)["peak"]
    assert (peak["bytes"], peak["site"]) == (18_907_156, "job.py:7")
    assert [(held["holder"], held["unused"]) for held in peak["held"][:1]] == [("encoder", True)]
    largest = peak["temporaries"][0]
    assert (largest["operation"], largest["shape"], largest["site"]) == (
        "Matmul",
        [2048, 1024],
        "job.py:6",
    )
    assert "encoder" in peak["advice"]


@pytest.mark.interpreter
def test_a_graph_that_grows_on_the_random_state():
    def program(fixed):
        for _ in range(40):
            mx.random.normal((4,))
            mx.eval(mx.ones(1), mx.random.state if fixed else None)

    (finding,) = recorded(program, False).findings
    assert (finding.holder, finding.fix[-24:]) == ("mx.random.state", "mx.eval(mx.random.state)")
    assert finding.site.endswith(f":{program.__code__.co_firstlineno + 2}")
    assert recorded(program, True).findings == []


def test_a_graph_that_grows_after_a_longer_one_from_before_was_evaluated():
    total = sum(range(2000), mx.array(0))
    with pa.record() as recording:
        mx.eval(mx.ones(1))
        mx.eval(total)
        for _ in range(40):
            total = total + 1
            mx.eval(mx.ones(1))
    assert summary(recording.report) == [("pending_graph", "total")]


def test_a_model_that_evaluates_as_it_is_built_is_no_finding():
    with pa.record() as recording:
        layers = []
        for _ in range(200):
            layers.append(nn.Linear(4, 4).apply(lambda weight: mx.ones(weight.shape)))
            mx.eval(layers[-1])
    assert "mx.random.state" not in str(recording.report.findings)


def test_replies_that_the_last_step_builds_are_no_leak_and_leave_the_model_in_use():
    def program():
        model = ready(nn.Linear(1024, 512))
        for _ in range(12):
            states, lengths = ready([model(mx.ones((60, 1024))), mx.arange(60)])
        return len(replies(states, lengths))

    def replies(states, lengths):
        return [states[i, : lengths[i].item()] * 2 for i in range(60)]

    report = recorded(program)
    assert (report.findings, report.notes) == ([], []) and not any(h.site for h in report.idle)


def test_a_container_of_no_bytes_is_no_finding():
    def program():
        table, rows = plain_megabyte(), []
        for i in range(200):
            rows.append(ready(table[i : i + 2]))
            mx.eval(mx.arange(4))

    report = recorded(program)
    assert (report.findings, report.notes) == ([], [])


def test_first_weights_that_are_drawn_and_replaced_are_no_finding():
    def program():
        for _ in range(20):
            mx.eval(nn.Linear(4, 4).apply(lambda weight: mx.ones(weight.shape)))

    assert recorded(program).findings == []


@pytest.mark.interpreter
def test_a_draw_with_a_key_makes_no_random_state():
    """A state from before a fork would give each child the same numbers."""
    code = """
        import mlx.core as mx, pyarray as pa
        with pa.record():
            mx.random.normal((4,), key=mx.random.key(0))
            mx.random.bernoulli(0.5, (4,), mx.random.key(0))
        print([array for array in pa.live_arrays() if array.dtype == "uint32"])
        """
    assert run_code(code).stdout == "[]\n"


@pytest.mark.parametrize("change", ["nothing", "pending", "dropped"])
def test_a_data_set_of_small_arrays_is_named_few_times_and_its_changes_are_seen(
    monkeypatch, change
):
    def program():
        data, history = [mx.array([i]) for i in range(2000)], []
        for step in range(60):
            history.append(plain_megabyte())
            if change == "pending" and step > 10:
                data[0] += 1
            if change == "dropped" and step == 10:
                del data[300:]

    def counting(*arguments, **options):
        found = take(*arguments, **options)
        named.append(len(found.census.arrays))
        return found

    named, take = [], Sampler.take
    monkeypatch.setattr(Sampler, "take", counting)
    report = recorded(program)
    expected = [("growing_container", "history[*]"), ("pending_graph", "data[*]")]
    assert summary(report) == expected[: 1 + (change == "pending")]
    (data,) = (row for row in report.holders if "data" in row.holder)
    assert data.arrays == (300 if change == "dropped" else 2000)
    assert change == "pending" or sum(count > 1000 for count in named) <= 3


def test_plain_objects_beside_a_leak_are_walked_at_most_twice(monkeypatch):
    from pyarray._holders import namer

    def program():
        data, history = [[{"id": [i]} for i in range(100)] for _ in range(100)], []
        last[:] = [id(data[-1][-1])]
        for _ in range(60):
            history.append(plain_megabyte())
            history[-1].sum().item()

    last, visits, held_by = [], [], namer.held_by
    monkeypatch.setattr(namer, "held_by", lambda obj: visits.append(id(obj)) or held_by(obj))
    assert summary(recorded(program)) == [("growing_container", "history[*]")]
    assert 1 <= visits.count(last[0]) <= 2
