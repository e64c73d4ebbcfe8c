import codecs
import contextlib
import functools
import gc
import json
import pickle
import sys
import threading
import types
import weakref

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import structlog
from support.memory import MIB, about, active, plain_megabyte, ready
from support.processes import ROOT, run_code
from support.threads import inside_an_evaluation, paused_thread

import pyarray as pa
from pyarray._arrays import graph
from pyarray._arrays.graph import buffer_size
from pyarray._holders import threads
from pyarray._records import storage

pytestmark = pytest.mark.interpreter

SAMPLE = ROOT / "tests" / "samples" / "snapshot-1.json"
LEFT_OUT = "left out where another thread may be evaluating"


def largest_holder():
    return pa.snapshot().arrays[0].holder


def test_paths_read_as_python():
    model = nn.Sequential(nn.Identity(), nn.Linear(512, 512))
    mx.eval(model)
    assert largest_holder() == "test_paths_read_as_python() -> model.layers[1].weight"


def test_paths_cross_tracebacks_views_and_threads():
    def handle():
        activations = plain_megabyte()
        raise KeyError(activations.size)

    def failure():
        try:
            handle()
        except KeyError as error:
            return error

    def work(pause):
        job = plain_megabyte()
        pause()
        return job

    holder = [None, None, failure()]
    assert largest_holder().endswith("holder[2] -> handle() -> activations")
    holder = {"x y": np.ndarray(1, np.float32, buffer=plain_megabyte())}
    assert largest_holder().endswith("holder['x y'].base")
    del holder
    with paused_thread(work):
        assert largest_holder() == "thread 'worker' -> work() -> job"


def test_an_array_deep_in_a_library_is_found(monkeypatch):
    monkeypatch.setattr(json.JSONDecoder, "stash", [plain_megabyte()], raising=False)
    monkeypatch.setattr(json, "stash", plain_megabyte(), raising=False)
    holders = {record.holder for record in pa.snapshot().arrays[:2]}
    assert holders == {"JSONDecoder.stash[0]", "json.stash"}


def test_totals_add_up_and_garbage_is_left_for_the_collector():
    before = pa.snapshot()
    gc.disable()
    try:
        kept, pending, cycle = plain_megabyte(), plain_megabyte().sum(), [plain_megabyte()]
        cycle.append(cycle)
        del cycle
        now = pa.snapshot()
        assert active() == now.totals.active_bytes
    finally:
        gc.enable()
    change = (now - before).totals
    assert [change.reachable_bytes, change.garbage_bytes, change.unowned_bytes] == [about(MIB)] * 3
    totals = now.totals
    assert (
        totals.reachable_bytes + totals.garbage_bytes + totals.unowned_bytes == totals.active_bytes
    )
    assert totals.process_bytes > totals.active_bytes
    assert [r.buffer_bytes for r in now.arrays if r.garbage] == [kept.nbytes]
    assert buffer_size(pending) is None


def test_looking_keeps_nothing_and_changes_no_setting():
    a = plain_megabyte()
    gone, settings = weakref.ref(a), (gc.get_threshold(), gc.callbacks[:], sys.gettrace())
    gc.disable()
    try:
        looked = pa.snapshot(), pa.why(a)
        assert not gc.isenabled()
        del a
        assert gone() is None
    finally:
        gc.enable()
    assert (gc.get_threshold(), gc.callbacks, sys.gettrace()) == settings
    assert threading.stack_size() == 0
    assert pickle.loads(pickle.dumps(looked)) == looked


def test_no_user_code_runs():
    class Meta(type):
        def __getattribute__(cls, name):
            raise AssertionError(name)

        __eq__ = __hash__ = None

    class Hostile(dict, metaclass=Meta):
        def fail(self, *args):
            raise AssertionError("user code ran")

        __getattribute__ = __eq__ = __repr__ = __iter__ = __len__ = items = fail
        __hash__ = object.__hash__

    holder = Hostile({Hostile(): [plain_megabyte()]})
    assert largest_holder().endswith("holder[<Hostile>][0]")
    del holder, Hostile
    gc.collect()


def test_a_diff_is_grouped_by_holder():
    state = types.SimpleNamespace(history=[], dropped=plain_megabyte(), same=plain_megabyte())
    before = pa.snapshot()
    state.history += [{"k": plain_megabyte(), "v": plain_megabyte()} for _ in range(2)]
    del state.dropped
    diff = pa.snapshot() - before
    rows = [(row.holder.split()[-1], row.arrays, row.bytes) for row in diff.holders]
    assert rows == [("state.history[*]", 4, 4 * MIB), ("state.dropped", -1, -MIB)]
    assert "+4.0 MiB" in str(diff)


def test_why_lists_every_way_to_an_array():
    a = plain_megabyte()
    cache, view = {"keys": [a]}, np.asarray(a)
    pa.pin([a])
    paths = {path.removeprefix("test_why_lists_every_way_to_an_array() -> ") for path in pa.why(a)}
    assert {path.split(":")[0] for path in paths} == {
        "a",
        "cache['keys'][0]",
        "view.base.obj",
        "list pinned at test_snapshot.py",
    }
    assert cache and view.size
    for hopeless in (None, "model"):
        with pytest.raises(TypeError, match="an MLX array"):
            pa.why(hopeless)


def test_the_log_can_name_arrays_by_holder():
    history = [plain_megabyte(), pa.track(plain_megabyte(), "named")]
    with structlog.testing.capture_logs() as logs:
        pa.log_arrays(limit=len(history), holders=True)
    assert sorted(event["name"].split()[-1] for event in logs[:2]) == ["history[0]", "named"]


def test_a_snapshot_survives_saving_and_names_stay_text(tmp_path):
    holder = types.SimpleNamespace(**{"\x1b[2J\n": plain_megabyte()})
    snapshot = pa.snapshot()
    snapshot.save(tmp_path / "a.json")
    assert pa.load_snapshot(tmp_path / "a.json") == snapshot
    assert holder and r"holder.\x1b[2J\n" in str(snapshot)


@pytest.mark.parametrize(
    "resave",
    [
        str.encode,
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text, parse_int=float)).encode(),
        lambda text: json.dumps(json.loads(text), indent=2).replace("\n", "\r\n").encode(),
    ],
)
def test_a_stored_snapshot_opens_however_it_was_saved(tmp_path, resave):
    (tmp_path / "A.JSON").write_bytes(resave(SAMPLE.read_text()))
    snapshot = pa.load_snapshot(tmp_path / "A.JSON")
    assert (snapshot.holders[0].holder, snapshot.holders[0].bytes) == ("history[*]", 3 * MIB)
    assert (snapshot.arrays[0].shape, snapshot.totals.reachable_bytes) == ((512, 512), 3 * MIB)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: "", "not a pyarray snapshot"),
        (lambda text: '{"a": 1}', "not a pyarray snapshot"),
        (lambda text: '{"a":' * 100_000, "Cannot read"),
        (lambda text: text[:-30], "damaged or cut off"),
        (lambda text: text.replace('"version":1', '"version":2'), "version 2.*Upgrade pyarray"),
        (lambda text: text.replace('"nbytes":1048576', '"nbytes":"x"'), "'nbytes' is 'x'"),
        (lambda text: text.replace("pyarray.snapshot", "pyarray.recording"), "pyarray show"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, damage, message):
    (tmp_path / "a.json").write_text(damage(SAMPLE.read_text()))
    with pytest.raises(pa.PyArrayError, match=message):
        pa.load_snapshot(tmp_path / "a.json")


def test_an_oversized_file_is_refused(tmp_path):
    with open(tmp_path / "a.json", "wb") as file:
        file.truncate(storage.MAX_BYTES + 1)
    with pytest.raises(pa.PyArrayError, match="limit of 512 MiB"):
        pa.load_snapshot(tmp_path / "a.json")


@pytest.mark.once
def test_a_pending_chain_of_a_million_nodes_is_measured():
    result = run_code(
        """
        import mlx.core as mx, pyarray as pa
        x = mx.array(1.0)
        for _ in range(1_000_000):
            x = -x
        print(pa.snapshot().groups[0].pending_nodes)
        """
    )
    assert result.stdout == "1000000\n"


def test_a_graph_is_not_read_once_a_waiting_thread_has_begun_to_evaluate(monkeypatch):
    def begin_after_the_guess(idents):
        evaluating.enter_context(inside_an_evaluation())
        return False

    pending = -mx.array(1.0)
    with paused_thread(lambda pause: pause()), contextlib.ExitStack() as evaluating:
        assert graph.sizes([[pending]])[0]["operations"] == 1
        assert LEFT_OUT not in str(pa.snapshot())
        with monkeypatch.context() as patch:
            patch.setattr(threads, "any_busy", begin_after_the_guess)
            assert graph.sizes([[pending]]) == [None]
        assert LEFT_OUT in str(pa.snapshot())


def test_looking_while_threads_evaluate_never_crashes():
    result = run_code(
        """
        import queue, sys, threading
        import mlx.core as mx, pyarray as pa

        sys.setswitchinterval(1e-4)
        stop, built, shared, values = threading.Event(), queue.SimpleQueue(), {}, set()

        def work(name):
            while not stop.is_set():
                x = mx.ones(64)
                for _ in range(5000):
                    x = x + 1
                shared[name] = x
                built.put(None)
                mx.eval(x)
                values.update(x.tolist())

        threads = [threading.Thread(target=work, args=(n,)) for n in "ab"]
        [thread.start() for thread in threads]
        for _ in range(30):
            built.get()  # Each snapshot starts as an evaluation does.
            pa.snapshot()
        pa.find_leaks(lambda: mx.eval(mx.ones(4)))
        stop.set()
        [thread.join() for thread in threads]
        print(values)
        """
    )
    assert (result.stdout, result.stderr) == ("{5001.0}\n", "")


def test_a_walk_of_the_whole_heap_leaves_no_garbage_of_its_own():
    hidden = [plain_megabyte()]
    pa.why(hidden[0]), pa.snapshot()
    gc.collect()
    gc.disable()
    try:
        pa.why(hidden[0])
        hidden.append(hidden)
        gc.collect()  # Now only a walk of the whole heap can tell that it is garbage.
        del hidden
        assert pa.snapshot().arrays[0].garbage
        assert gc.collect() == 2
    finally:
        gc.enable()


def test_a_step_is_never_put_on_an_object_that_lacks_it():
    cached = functools.cache(lambda: types.SimpleNamespace(weight=plain_megabyte()))
    cached()
    (holder,) = (array.holder for array in pa.snapshot().arrays if "cached" in array.holder)
    assert holder.endswith("cached -> dict[()].weight")


def test_very_many_arrays_are_listed_as_few_are():
    base = plain_megabyte()
    kinds = [base, ready(base[:2]), base + 1, ready(mx.array([[1]], mx.int8)), mx.array([])]
    few = pa.live_arrays()
    padding = [mx.array(i, mx.int16) for i in range(20_001)]
    assert [r for r in pa.live_arrays() if r.dtype != "int16"] == few and kinds and padding
