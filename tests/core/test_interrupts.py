"""Ctrl-C at every point, interpreter exit, and disks that refuse."""

import gc
import itertools
import sys
import threading

import pytest
from support.memory import has_data
from support.processes import NO_BYTECODE, ROOT, run_code

import pyarray as pa
from pyarray._cpython.frames import stack
from pyarray._cpython.locking import lock
from pyarray._probe import probe

pytestmark = pytest.mark.interpreter

FINALIZERS = ("forget",)  # Python itself drops an error raised in these.


def interrupted_everywhere(work, check):
    """Run `work` again and again, each time with a `KeyboardInterrupt` at a new place."""

    def interrupt(frame, event, arg):
        # Python looks for signals as a function starts, and after each call of C code.
        if event in ("call", "c_return") and frame.f_code.co_name not in FINALIZERS:
            place = tuple((f.f_code, f.f_lasti) for f in itertools.islice(stack(frame), 3))
            if place not in tried:
                tried.add(place)
                raise KeyboardInterrupt

    tried, before = set(), -1
    while len(tried) > before:
        before = len(tried)
        try:
            sys.setprofile(interrupt)
            work()
        except KeyboardInterrupt as caught:
            _kept = caught  # Its traceback keeps every frame, as at an interactive prompt.
        finally:
            sys.setprofile(None)
        assert gc.isenabled() and not probe.open_scopes() and not probe.is_armed()
        assert not lock._is_owned() and not threading._active_limbo_lock._is_owned()
        check()
    return len(tried)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("untracked", [False, True])
@pytest.mark.parametrize("verb", ["scope", "sweep"])
def test_an_interrupt_anywhere_leaves_pins_and_the_registry_right(verb, untracked):
    weight, state, made, callbacks = pa.from_value(2), {}, [], list(gc.callbacks)
    pa.pin(weight)

    def work():
        with pa.pinned(weight, state), pa.scope("outer", include_untracked=untracked):
            state["kept"] = weight * 3
            made.append(pa.from_value(1))
            if verb == "sweep":
                pa.sweep(include_untracked=untracked)

    def check():
        assert (weight.pins, weight.item(), gc.callbacks) == (1, 2, callbacks)
        assert not state or state["kept"].item() == 6
        with pytest.raises(pa.PinError):
            pa.unpin(state)
        assert all(not array.valid or array.item() == 1 for array in made)
        pa.sweep()
        assert not any(map(has_data, made))
        state.clear(), made.clear()

    assert interrupted_everywhere(work, check) > 200


def test_looking_at_an_open_scopes_exit_does_not_end_it():
    with pa.scope() as scope:
        assert callable(scope.__exit__)
        array = pa.from_value(1)
    assert not array.valid


def test_pinned_also_decorates_a_function():
    array = pa.from_value(1)
    count = pa.pinned(array)(lambda depth: count(depth - 1) if depth else array.pins)
    assert (count(2), array.pins) == (3, 0)


@pytest.mark.parametrize("ending", ["pass", "sys.exit()"])
def test_exit_with_everything_open_is_silent(ending):
    result = run_code(
        f"""
        import sys, threading, time, mlx.core as mx, pyarray as pa
        from pyarray.runtime import Runtime

        def stream():
            with pa.scope(include_untracked=True), pa.pinned(model):
                yield pa.from_value(1) + 1

        def background():
            with pa.scope("thread"):
                kept = pa.from_value(1)
                time.sleep(60)

        model = [pa.from_values([1.0, 2.0])]
        first = next(suspended := stream())
        threading.Thread(target=background, daemon=True).start()
        for block in (pa.scope("open", include_untracked=True), pa.budget("1 GiB"), pa.record()):
            block.__enter__()
        session = Runtime().load("m", lambda x: x * model[0])
        futures = [session.submit({{"x": [1.0, 2.0]}}) for _ in range(20)]
        pa.free(freed := mx.ones(2))
        {ending}
        """
    )
    assert result.stdout + result.stderr == ""


WRITERS = {
    "array": "pa.from_values(range(9000)).save('file')",
    "snapshot": "many = [mx.array(i) for i in range(90)]; pa.snapshot().save('file')",
    "recording": "pa.record('file').__enter__().__exit__(); raise OSError",
    "report": "sys.argv[1:] = ['report', SAMPLE, '-o', 'file']; assert main() == 2; raise OSError",
    "trace": "sys.argv[1:] = ['export', SAMPLE, '-o', 'file']; assert main() == 2; raise OSError",
}
REFUSALS = {
    "full": "resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20))",
    "read-only": "os.chmod('file', 0o444); os.chmod('.', 0o555); os.geteuid() or os.seteuid(65534)",
}


@pytest.mark.parametrize("refusal", REFUSALS)
@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.once
def test_a_disk_that_refuses_loses_no_earlier_file(tmp_path, writer, refusal):
    (tmp_path / "file").write_text("earlier")
    sample = str(ROOT / "tests" / "samples" / "recording-1.jsonl")
    code = f"""
        import os, resource, sys, numpy.ma, mlx.core as mx, pyarray as pa
        from pyarray._commands.cli import main
        SAMPLE, sys.argv[1:] = {sample!r}, ["report", {sample!r}, "-o", "first"]
        main(), os.remove("first"), pa.snapshot()  # Imports all that it needs while it may.
        {REFUSALS[refusal]}
        try:
            {WRITERS[writer]}
        except OSError:
            print("refused")
        """
    assert run_code(code, NO_BYTECODE, cwd=tmp_path).stdout.endswith("\nrefused\n")
    assert [(f.name, f.read_text()) for f in tmp_path.iterdir()] == [("file", "earlier")]
