import atexit
import gc
import re
import sys
import weakref
from types import SimpleNamespace

import mlx.core as mx
import pytest
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from support.memory import MIB, about, active, megabyte, plain_megabyte
from traitlets.config import Config

import pyarray as pa
from pyarray._probe import probe

HOSTILE = "</script><b>\n\x1b[31m"


@pytest.fixture
def shell():
    main, config = sys.modules["__main__"], Config({"HistoryManager": {"enabled": False}})
    shell = InteractiveShell.instance(config=config)
    shell.run_line_magic("load_ext", "pyarray")
    shell.push({"mx": mx, "pa": pa, "block": plain_megabyte, "tracked": megabyte})
    yield shell
    shell.run_line_magic("release", "")
    shell.reset()
    shell.cleanup()
    atexit.unregister(shell.atexit_operations)
    InteractiveShell.clear_instance()
    sys.modules["__main__"] = main


@pytest.fixture
def run(shell):
    def run(cell):
        result = shell.run_cell(cell, store_history=True)
        result.raise_error()
        return result.result

    return run


def test_arrays_makes_a_model_one_row_that_opens(run):
    run("import mlx.nn as nn; model = nn.Linear(512, 1024); mx.eval(model); x = block()")
    listing = run("%arrays")
    assert [line.split()[-1] for line in repr(listing).splitlines()[:2]] == ["model", "x"]
    assert "model.weight" not in repr(listing)
    opened = listing._repr_html_().partition("<details>")[2].partition("</details>")[0]
    assert "model.weight" in opened and "model.bias" in opened
    assert "float32 1024x512  model.weight" in repr(run("%arrays model"))
    with pytest.raises(UsageError, match="'modle'"):
        run("%arrays modle")


def test_arrays_opens_any_path_whatever_else_holds_its_arrays(run):
    run("import mlx.nn as nn; model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512))")
    run("mx.eval(model); tied = {'a b': [model.layers[0].weight, block()]}")
    run("for layer in model.layers:\n    pass")
    assert "layer\n" not in repr(run("%arrays"))
    run("w = model.layers[0].weight")
    found = run("%arrays model model.layers[0], tied['a b']").variables
    assert [(v.name, len(v.arrays), round(v.bytes / MIB)) for v in found] == [
        ("model", 4, 2),
        ("model.layers[0]", 2, 1),
        ("tied['a b']", 2, 2),
    ]
    assert found[1].arrays[0].holder == "model.layers[0].weight"
    with pytest.raises(UsageError, match="IndexError"):
        run("%arrays model.layers[2]")


def test_arrays_shows_the_size_that_pending_arrays_will_have(run):
    run("lazy = mx.ones((1024, 1024)) + 1; pair = [block(), lazy * 2]")
    listing = run("%arrays")
    assert re.search(r"1.0 MiB +2 arrays  pair \(4.0 MiB more is pending\)", repr(listing))
    assert re.search(r"\(4.0 MiB\) +float32 1024x1024  lazy \(pending\)", repr(listing))
    assert "(4.0 MiB)" in listing._repr_html_()


def test_tables_neither_evaluate_nor_retain(run, shell):
    run("lazy = mx.random.normal((512, 512)); x = block()")
    before, alive = active(), weakref.ref(shell.user_ns["x"])
    for cell in ("%arrays", "pa.snapshot()", "%why lazy", "%why x", "%sweep --dry-run", "%release"):
        shell.display_formatter.format(run(cell), include=["text/plain", "text/html"])
    assert active() == about(before)
    run("del x")
    assert alive() is None


def test_sweep_and_its_dry_run(run, shell):
    run("a, b, plain = tracked(), tracked(), block()")
    assert "2 would be freed" in repr(run("%sweep --dry-run"))
    assert shell.user_ns["a"].valid
    with pytest.raises(UsageError, match="no variable 'c'"):
        run("%sweep --keep c")
    assert run("%sweep --keep b").released_bytes == about(MIB)
    assert run("%sweep --include-untracked --keep b").released_bytes == about(MIB)
    assert shell.user_ns["b"].valid


def test_why_names_every_holder(run, capsys):
    run("x = block(); table = {'k': [x]}")
    run("%why table['k'][0]")
    assert capsys.readouterr().out.split() == ["x", "table['k'][0]"]
    for line, message in (("nobody", "not defined"), ("{}", "a dict"), ("", "%why NAME")):
        with pytest.raises(UsageError, match=message):
            run(f"%why {line}")


def test_why_takes_a_holder_and_names_sharers_but_no_part_of_ipython(run, capsys):
    run("layers = [{'w': block()}]; row = layers[0]['w'][:8]; mx.eval(row)")
    run("layers[0]")
    capsys.readouterr()
    run("%why layers[0]")
    lines = set(capsys.readouterr().out.splitlines())
    assert lines == {"layers[0]", "_", "_2", "Out[2]", "row (shares a buffer)"}
    run("%why block()")
    assert capsys.readouterr().out == "No variable or object holds it.\n"


@pytest.mark.parametrize("flag", ["", "--include-untracked"])
@pytest.mark.parametrize("make", ["block", "tracked"])
def test_a_variable_from_before_the_cell_survives_its_scope(run, make, flag):
    run(f"w, state = {make}(), None")
    before = active()
    for _ in range(3):  # Its own variables are not older ones the next time.
        run(f"%%scope {flag}\nw = w * 2; state = [w + 1]; spare = w * 3; mx.eval(state, spare)")
    assert run("w.max().item(), state[0].max().item(), spare.valid") == (8, 9, False)
    assert active() - before == about(MIB)


@pytest.mark.parametrize("flag", ["", "--include-untracked"])
def test_a_variable_from_a_start_up_file_survives_a_scope_too(run, shell, flag):
    shell.push({"w": megabyte(), "state": {}}, interactive=False)
    run(f"%%scope {flag}\nw = w * 2; state['w'] = w + 1")
    assert run("w.max().item(), state['w'].valid") == (2, not flag)


def test_scope_keeps_what_the_cell_stores_in_an_older_object(run):
    run("state = {'w': tracked()}")
    run("%%scope\nstate['w'] = state['w'] * 2")
    assert run("state['w'].max().item()") == 2


@pytest.mark.parametrize("make", ["block", "tracked"])
def test_after_an_error_the_scope_still_frees(run, shell, make):
    run(f"w = {make}()\ndef fail():\n    inner = {make}()\n    1 / 0")
    before = active()
    result = shell.run_cell(f"%%scope\nw = w * 2; mx.eval(w); spare = {make}()\nfail()")
    assert type(result.error_in_exec) is ZeroDivisionError
    assert active() == about(before) and run("w.max().item()") == 2


@pytest.mark.parametrize("last", ["total.item()", "total"])
def test_peak_explains_the_cell(run, last):
    run("x = mx.random.normal((1024, 8)); mx.eval(x); mx.reset_peak_memory()")
    peak = run(f"%%peak\ntotal = (x @ x.T).max()\n{last}")
    assert peak.bytes == mx.get_peak_memory() and peak.measured
    assert (peak.temporaries[0].shape, peak.temporaries[0].site) == ((1024, 1024), "In[2]:2")
    assert not probe.is_armed()


def test_peak_says_when_nothing_was_evaluated(run, capsys):
    assert run("%%peak\nlazy = mx.ones(9) * 2") is None
    assert "%estimate" in capsys.readouterr().out


def test_estimate_with_fit_gives_the_lowest_rise(run):
    run("total = sum(mx.arange(2.0**18) for _ in range(30))")
    assert run("%estimate --fit total").bytes == about(2 * MIB)
    assert run("%estimate total").bytes > 8 * MIB


def test_estimate_with_chunk_gives_a_lower_one(run):
    run("points = mx.arange(2048.0)")
    assert run("%estimate --chunk (points[:, None] - points).min(1)").bytes < MIB
    assert run("%estimate --fit (points[:, None] - points).min(1)").bytes > 16 * MIB


def test_estimate_names_the_layer_and_evaluates_nothing(run):
    run("import mlx.nn as nn; layers = [nn.Linear(8, 1024)]; x = mx.ones((1024, 8)); mx.eval(x)")
    run("for layer in layers:\n    pass")
    before = active()
    found = run("%estimate --resident layers layers[0](x)")
    assert (found.temporaries[0].module, found.temporaries[0].bytes) == ("layers[0]", 4 * MIB)
    assert found.resident_bytes >= 32 << 10 and active() == about(before)
    for line in ("", "3", "x +"):
        with pytest.raises(UsageError):
            run(f"%estimate {line}")


@pytest.mark.parametrize("make", ["block", "tracked"])
def test_scope_keeps_the_names_given_and_the_cells_value(run, shell, make):
    run(f"old = {make}()")
    before = active()
    value = run(f"%%scope a, b\na, b, c, d = {make}(), [{make}()], [{make}()], {make}(2.0)\nd")
    assert active() - before == about(3 * MIB)
    assert value.sum().item() == 2 * value.size
    assert run("(old + a + b[0]).max().item()") == 3
    with pytest.raises(pa.FreedArrayError, match=r"ended at In\[2\]"):
        run("c[0] + 1")


def test_scope_spares_plain_arrays_in_older_objects_unless_asked(run):
    run("state = []")
    before = active()
    run("%%scope\nstate.append(block()); alias = state[0]")
    assert active() - before == about(MIB)
    run("%%scope --include-untracked\nstate.append(block())")
    assert active() - before == about(MIB)


def test_scope_with_a_misspelt_name_frees_nothing(run):
    with pytest.raises(UsageError, match="no 'resutl'"):
        run("%%scope resutl\nresult = tracked()")
    assert run("result.valid")


def test_scope_passes_an_error_on_and_keeps_the_names(run):
    with pytest.raises(ZeroDivisionError):
        run("%%scope a\na, b = tracked(), tracked()\n1 / 0")
    assert run("a.valid, b.valid") == (True, False)


def test_leaks_repeats_the_cell(run):
    run("history = []")
    (finding,) = run(
        "%%leaks --steps 5 --warmup 1\nx = block()\nhistory.append(-x); mx.eval(history)"
    ).findings
    assert (finding.kind, finding.holder, finding.site) == (
        "growing_container",
        "history[*]",
        "In[2]:3",
    )
    assert run("len(history)") == 6
    assert run("%%leaks --ignore history\nhistory.append(block())").findings == []


def test_memwatch_speaks_only_when_memory_moved(run, capsys):
    run("%memwatch on")
    run("%memwatch ON")
    run("x = block()")
    (line,) = capsys.readouterr().out.splitlines()
    assert "(+1.0 MiB), peak" in line and "cache" in line
    run("y = 1")
    run("%memwatch off")
    run("del x")
    assert capsys.readouterr().out == ""
    with pytest.raises(UsageError):
        run("%memwatch loudly")


def test_release_drops_only_what_history_alone_holds(run, shell):
    run("kept = block(3.0)")
    for cell in ("block()", "kept", "'text'", "(kept, block())", "block() * 2"):
        run(cell)
    before = active()
    result = run("%release")
    assert len(result.freed) == 3 and not result.skipped
    assert result.released_bytes == before - active() == about(3 * MIB)
    assert run("Out[3] is kept, Out[4], kept.max().item()") == (True, "text", 3)
    assert not {2, 5, 6} & set(shell.user_ns["Out"])
    run("'next'")
    assert shell.user_ns["_"] == "next"


def test_release_drops_the_last_traceback_unless_a_variable_has_it(run, shell):
    shell.run_cell("def fail():\n    big = block()\n    1 / 0\nfail()", store_history=True)
    run("import sys; error = sys.last_value")
    assert run("%release").released_bytes == 0
    run("del error")
    assert run("%release").released_bytes == about(MIB)
    assert not hasattr(sys, "last_traceback")


def test_release_spares_pins_and_views(run):
    run("import numpy as np")
    run("block(5.0)")
    run("pa.pin(_)")
    run("block(7.0)")
    run("view = np.asarray(_)")
    result = run("%release")
    assert (result.released_bytes, [a.name for a in result.skipped]) == (0, ["Out[2]"])
    gc.collect()
    assert run("Out[2].max().item(), view.max()") == (5, 7)


def test_unloading_removes_the_magics_and_the_watch(run, shell, capsys):
    run("%memwatch on")
    run("%unload_ext pyarray")
    run("x = block()")
    assert capsys.readouterr().out == ""
    assert "arrays" not in shell.magics_manager.magics["line"]
    run("%load_ext pyarray")


def test_every_display_keeps_names_as_text(shell):
    before, table = pa.snapshot(), {HOSTILE: [megabyte(name=HOSTILE)]}
    shell.push({"table": (holder := SimpleNamespace(**table))})
    report = pa.find_leaks(lambda: vars(holder)[HOSTILE].append(megabyte(name=HOSTILE)), 4, 0)
    shown = [report, report.findings[0], pa.snapshot(), pa.snapshot() - before, table[HOSTILE][0]]
    shown += [shell.run_line_magic("arrays", "table")]
    pages = [shell.display_formatter.format(obj)[0] for obj in shown]
    pages += [shell.display_formatter.format(obj)[0] for obj in (pa.sweep(), table[HOSTILE][0])]
    for page in pages:
        assert "&lt;/script&gt;&lt;b&gt;" in page["text/html"]
        assert "</script>" not in page["text/html"]
        assert "\x1b" not in page["text/html"] + page["text/plain"]
    assert "was freed by the sweep" in pages[-1]["text/html"]


def test_an_arrays_display_has_its_values_only_once_they_exist():
    array = pa.from_values([1, 2], name="pair") * 21
    assert "pending" in array._repr_html_()
    mx.eval(array)
    assert "[21, 42]" in array._repr_html_()


def test_the_error_for_a_freed_array_names_no_part_of_ipython(run):
    run("ip = get_ipython(); table = {'k': [tracked()]}")
    run("table['k'][0]")
    run("pa.free(table);")
    with pytest.raises(pa.FreedArrayError, match=r"held by table\['k'\]\[0\]\."):
        run("_ + 1")
    run("del table")
    with pytest.raises(pa.FreedArrayError) as caught:
        run("_ + 1")
    assert "held by" not in str(caught.value)


TRAINING = """
def loss(x):
    for _ in range(40):
        x = mx.sin(x)
    return x.sum()
x = mx.arange(2.0**15); mx.eval(x)
"""
STEP = "mx.eval(mx.grad(loss)(x))"


def test_the_advice_on_a_cell_is_a_magic_that_holds_until_it_is_turned_off(run, capsys):
    run(TRAINING)
    mx.reset_peak_memory()
    peak = run(f"%%peak\n{STEP}")
    magic = re.match(r'%budget ".+?" --fit', peak.advice)[0]
    run(magic)
    assert "--fit, until %budget off" in capsys.readouterr().out
    mx.reset_peak_memory()
    run(STEP), run(STEP)
    assert mx.get_peak_memory() <= peak.fit_bytes < peak.bytes / 2
    run("%budget OFF")
    run(STEP)
    assert mx.get_peak_memory() > 2 * peak.fit_bytes and not probe.is_armed()


def test_without_the_extension_the_advice_is_a_with_block(run):
    run(f"{TRAINING}%budget 1 GiB")
    pa.unload_ipython_extension(InteractiveShell.instance())
    assert not probe.is_armed()
    peak = run(f"with pa.record() as recording:\n    {STEP}\nrecording.report.peak")
    mx.reset_peak_memory()
    run(re.match(r"with pa.budget\(.+?\)", peak.advice)[0] + f": {STEP}")
    assert mx.get_peak_memory() <= peak.fit_bytes
    run("%load_ext pyarray\n%reload_ext pyarray")


def test_a_budget_for_one_cell_covers_its_value_and_ends_after_an_error(run):
    run(TRAINING)
    mx.reset_peak_memory()
    gradient = run(f"%%budget --budget {active() + 2 * MIB} --fit\nmx.grad(loss)(x)")
    assert gradient.shape == (2**15,) and mx.get_peak_memory() <= active() + 2 * MIB
    with pytest.raises(pa.MemoryBudgetError, match="not started"):
        run(f"%%budget 1 MiB --strict\n{STEP}")
    assert not probe.is_armed()


def test_a_new_budget_replaces_the_old_one_unless_it_is_wrong(run, capsys):
    run(f"{TRAINING}%budget 1MiB --strict")
    for line in ("lots", "1 GiB --strict --soft", "1 GiB --fits", "''"):
        with pytest.raises(UsageError):
            run(f"%budget {line}")
    with pytest.raises(pa.MemoryBudgetError, match="`%%leaks` explains"):
        run("%budget 1 KiB")
    capsys.readouterr()
    run("%budget")
    assert "The budget is 1.0 MiB --strict" in capsys.readouterr().out
    run(f"%budget 1 GiB --chunk --soft\n{STEP}\n%budget off\n%budget off")
    assert "No budget" in capsys.readouterr().out and not probe.is_armed()


def test_an_idle_model_in_the_history_is_told_to_release_it(run):
    run("import gc, mlx.nn as nn; recorder = pa.record().__enter__()")
    run("mx.eval(model := nn.Linear(512, 1024)); model")
    run("None"), run("del model; gc.collect();")
    (held,) = run("recorder.__exit__(); recorder.report.idle")
    assert "`%release`" in held.fix and run("%release").released_bytes == about(2 * MIB)
