import queue

import mlx.core as mx
import pytest
from structlog.testing import capture_logs
from support.memory import MIB, about, megabyte

import pyarray as pa


def work():
    with pa.scope("request"):
        kept = [megabyte()]
    with pa.scope():
        kept.append(megabyte())
    kept.append(megabyte())
    pa.sweep(dry_run=True)
    pa.sweep()
    return pa.map_batches(mx.negative, mx.ones(3)).tolist()


def test_named_scopes_sweeps_and_batches_report_to_a_callback():
    events = []
    with pa.configure(telemetry_sink=events.append):
        work()
    assert [e["event"] for e in events] == [
        f"pyarray.{k}" for k in ("scope", "sweep", "batch", "batch")
    ]
    for event in events[:2]:
        assert (event["freed_arrays"], event["released_bytes"]) == (1, about(MIB))
        assert 0 < event["seconds"] < 60 and event["active_bytes"] + MIB <= event["peak_bytes"]
    assert events[0]["name"] == "request"
    assert [(e["start"], e["rows"]) for e in events[2:]] == [(0, 1), (1, 2)]


def test_the_log_gets_debug_events_unless_telemetry_is_off(capsys):
    work()
    assert capsys.readouterr() == ("", "")
    with capture_logs() as logs:
        work()
        with pa.configure(enable_telemetry=False):
            work()
    assert [event["log_level"] for event in logs] == ["debug"] * 4


def test_telemetry_leaves_the_peak_alone():
    megabyte()
    peak = mx.get_peak_memory()
    with pa.configure(telemetry_sink=print), pa.scope("request"):
        pa.sweep()
    assert mx.get_peak_memory() == peak


def test_a_full_queue_drops_events_and_says_so_once():
    with capture_logs() as logs, pa.configure(telemetry_sink=(events := queue.Queue(1))):
        assert work() == [-1] * 3
    assert events.get_nowait()["name"] == "request"
    assert [(event["log_level"], event["error"]) for event in logs] == [("warning", "Full()")]


@pytest.mark.parametrize("sink", [lambda event: 1 / 0, pa.scoped(lambda event: None)])
def test_a_sink_that_raises_or_uses_scopes_breaks_nothing(sink):
    with pa.configure(telemetry_sink=sink):
        assert work() == [-1] * 3
