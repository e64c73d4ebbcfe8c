import gc
import json
import logging
import pickle
import random
import re

import mlx.core as mx
import pytest
import structlog
from IPython.lib.pretty import pretty
from support.memory import MIB, about, active, megabyte, plain_megabyte
from support.processes import run_code

import pyarray as pa
from pyarray._arrays.buffers import buffers_of
from pyarray._arrays.graph import buffer_size

pytestmark = pytest.mark.once


def events(**options):
    with structlog.testing.capture_logs() as logs:
        pa.log_arrays(**options)
    return logs


def test_records_are_sorted_by_real_buffer():
    whole = mx.contiguous(mx.zeros((1024, 1024)))
    row = pa.track(whole[:1], "row")
    spread = pa.track(mx.broadcast_to(mx.array(1.0), (MIB,)), "spread")
    mx.eval(row, spread)
    del whole
    plain = plain_megabyte()
    pa.pin(row)
    records = pa.live_arrays()
    assert [(r.name, r.nbytes, r.buffer_bytes, r.pins, r.tracked) for r in records[:2]] == [
        ("row", 4096, 4 * MIB, 1, True),
        (None, plain.nbytes, MIB, 0, False),
    ]
    assert next(r.buffer_bytes for r in records if r.name == "spread") < 1024
    assert pa.live_arrays(limit=1) == pa.live_arrays(min_bytes=MIB + 1) == records[:1]


def test_looking_neither_evaluates_nor_retains():
    a = megabyte()
    pending = pa.track(a + 1, "pending")
    gc.disable()
    try:
        records, logs = pa.live_arrays(), events()
        assert buffer_size(pending) is None
        assert [r.name for r in records if r.pending and r.name] == ["pending"]
        before = active()
        del a, pending
        assert before - active() == about(MIB)
    finally:
        gc.enable()
    assert logs


def test_totals_add_up_and_count_a_shared_buffer_once():
    start = events()[-1]
    a = megabyte(name="a")
    clone, alone = a.clone(), megabyte(name="alone")
    pending, freed = megabyte().sum(), megabyte()
    pa.free(freed)
    *arrays, totals = events(limit=3)
    assert sorted((e["name"], e["shared"]) for e in arrays) == [("a", 1), ("a", 1), ("alone", 0)]
    assert [e["event"] for e in (*arrays, totals)] == ["pyarray.array"] * 3 + ["pyarray.totals"]
    assert totals["arrays"] - start["arrays"] == len([a, clone, alone, pending])
    assert totals["held_bytes"] - start["held_bytes"] == 2 * MIB
    assert totals["unowned_bytes"] - start["unowned_bytes"] == about(MIB)
    assert totals["held_bytes"] + totals["unowned_bytes"] == totals["active_bytes"] == active()
    assert (totals["cache_bytes"], totals["peak_bytes"]) == (
        mx.get_cache_memory(),
        mx.get_peak_memory(),
    )


@pytest.mark.parametrize("count", [40, 1000])
@pytest.mark.parametrize("seed", range(5))
def test_sharers_are_grouped_exactly(seed, count):
    bases = [mx.array([i] * 4, mx.bfloat16) for i in range(count)]
    choices = random.Random(seed).choices(range(count), k=2 * count)
    views = [bases[i][n % 3 :: 1 if n % 2 else -1] for n, i in enumerate(choices)]
    mx.eval(views)
    assert buffers_of(views).owners == [choices.index(i) for i in choices]


def test_frozen_arrays_are_listed():
    hidden = [megabyte(name="hidden")]
    gc.freeze()
    try:
        assert pa.live_arrays()[0].name == hidden[0].name
    finally:
        gc.unfreeze()


def test_pinned_holders_are_named_and_strong_pins_shown():
    items = [megabyte()]
    pa.pin(items)
    first, *_, totals = events()
    assert first["pinned_by"][0].startswith("list pinned at test_log.py:")
    assert (first["pins"], totals["kept_by_pins"]) == (0, list(first["pinned_by"]))


def test_with_no_configuration_the_log_is_a_table_named_by_holders():
    code = """
        import mlx.core as mx, pyarray as pa
        model = {"layers": [mx.arange(1 << 18), mx.contiguous(mx.zeros((2, 1 << 20), mx.int8))]}
        named = pa.track(mx.arange(1 << 17), "cache")
        mx.eval(model, named)
        lazy = mx.ones((3, 1 << 18))
        pa.log_arrays(limit=4)
        """
    result = run_code(code)
    assert not result.stdout
    assert result.stderr.splitlines()[:5] == [
        "     size  dtype    shape      name",
        "  2.0 MiB  int8     2x1048576  model['layers'][1]",
        "  1.0 MiB  int32    262144     model['layers'][0]",
        "512.0 KiB  int32    131072     cache",
        "(3.0 MiB)  float32  3x262144   lazy (pending)",
    ]
    assert result.stderr.splitlines()[-2].startswith("Active 3.5 MiB")


@pytest.mark.parametrize(("columns", "most"), [(200, 100), (80, 80)])
def test_the_table_fits_and_names_stay_text(capsys, monkeypatch, columns, most):
    monkeypatch.setenv("COLUMNS", str(columns))
    a = megabyte(name="a\x1b[2J\nb" + "c" * 500 + "end")
    _view = a.reshape(*[2] * 18)[:1]
    mx.eval(_view)
    pa.log_arrays(limit=2)
    err = capsys.readouterr().err
    assert max(map(len, err.splitlines())) <= most
    assert "\x1b" not in err and "a\\x1b[2J\\nb" in err and "cend" in err


def test_live_arrays_is_a_list_that_shows_as_a_table_and_holds_nothing():
    store = {"first": [mx.contiguous(mx.zeros(MIB)), plain_megabyte()]}
    mx.eval(store)
    records, before = pa.live_arrays(), active()
    assert re.search(r"4.0 MiB  float32 +1048576 .*store\['first'\]\[0\]", repr(records))
    assert "store[&#x27;first&#x27;][0]</td>" in records._repr_html_()
    assert len(repr(records[1:2]).splitlines()) == 2 and pretty(records) == repr(records)
    assert records[0].name is None and pickle.loads(pickle.dumps(records)) == list(records)
    store.clear()
    assert before - active() == about(5 * MIB) and "<gone since>" in repr(records)


def through_logging(*processors, wrapper_class=structlog.stdlib.BoundLogger):
    first = [structlog.stdlib.filter_by_level, structlog.stdlib.add_logger_name]
    structlog.configure(
        [*first, structlog.stdlib.PositionalArgumentsFormatter(), *processors],
        wrapper_class,
        logger_factory=structlog.stdlib.LoggerFactory(),
    )


def with_extras(record):
    return f"{record.getMessage()} {vars(record)}"


SET_UPS = {
    "defaults": lambda: structlog.stdlib.recreate_defaults(log_level=None),
    "json": lambda: through_logging(structlog.processors.JSONRenderer()),
    "kwargs": lambda: through_logging(structlog.stdlib.render_to_log_kwargs),
    "args": lambda: through_logging(structlog.stdlib.render_to_log_args_and_kwargs),
    "formatter": lambda: through_logging(structlog.stdlib.ProcessorFormatter.wrap_for_formatter),
    "async": lambda: through_logging(
        structlog.processors.JSONRenderer(), wrapper_class=structlog.stdlib.AsyncBoundLogger
    ),
}


@pytest.mark.parametrize("set_up", SET_UPS)
def test_events_arrive_through_the_standard_logging_module(caplog, set_up):
    caplog.set_level(logging.DEBUG)
    SET_UPS[set_up]()
    _array = megabyte(name="weights")
    pa.log_arrays(limit=1)
    with pa.configure(enable_telemetry=True), pa.scope("request"):
        pass
    array, totals, scope = map(with_extras, caplog.records)
    assert {record.name for record in caplog.records} == {"pyarray"}
    assert all(word in array for word in ("pyarray.array", "weights", "buffer_bytes"))
    assert "pyarray.totals" in totals and "pyarray.scope" in scope and "request" in scope


def test_numbers_stay_numbers_in_json(capsys):
    structlog.configure(processors=[structlog.processors.JSONRenderer()])
    a = megabyte(name="a")
    pa.log_arrays(limit=1)
    event = json.loads(capsys.readouterr().out.splitlines()[0])
    assert (event["name"], event["shape"], event["buffer_bytes"]) == (a.name, [MIB // 4], MIB)


@pytest.mark.parametrize(
    "renderer",
    [
        structlog.processors.JSONRenderer(),
        structlog.dev.ConsoleRenderer(colors=False),
        structlog.processors.KeyValueRenderer(),
        structlog.processors.LogfmtRenderer(),
    ],
)
def test_an_array_is_logged_as_a_value_without_being_evaluated(renderer):
    pending, freed = pa.track(mx.ones(3) + 1, "logits"), pa.Array(1, name="gone")
    pa.free(freed)
    logger = structlog.wrap_logger(structlog.ReturnLogger(), processors=[renderer])
    line = logger.info("step", a=pending, b=[freed])
    assert all(word in line for word in ("logits", "gone", "pins", "float32", "shape", "12"))
    assert buffer_size(pending) is None


@pytest.mark.parametrize("options", [{"limit": -1}, {"min_bytes": "1 MiB"}])
def test_bad_limits_are_refused(options):
    with pytest.raises(ValueError, match="whole number"):
        pa.live_arrays(**options)
