"""The report as text, `diff` in CI, commands on PATH, and what is left out for sharing."""

import json
import os
import sys
import types
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest
from support.memory import MIB, plain_megabyte, ready
from support.processes import ROOT, command, pyarray

import pyarray as pa

SECRET = "sk-'made]-up"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_one_finding_and_a_peak_fit_on_a_screen_and_v_shows_all(monkeypatch):
    def a_function_whose_name_is_rather_long():
        parts = {name: ready(nn.Linear(256, 512)) for name in ("encoder", "decoder", "head")}
        scalar, history = ready(mx.array(1.0) + 1), []
        for _ in range(20):
            history.append(plain_megabyte())
            ready([nn.gelu(part(mx.ones((512, 256)))).sum() * scalar for part in parts.values()])

    with pa.record("run.jsonl"):
        a_function_whose_name_is_rather_long()
    monkeypatch.setenv("COLUMNS", "80")
    short, full = (command("show", *flags, "run.jsonl").stdout for flags in ([], ["-v"]))
    assert short.startswith("growing_container") and "advice" in short
    assert len(short.splitlines()) < 24 < len(full.splitlines())
    assert " 4 B" not in short and " 4 B" in full


def test_loading_a_model_is_no_note_and_its_parts_are_one_row():
    with pa.record() as recording:
        pipe = types.SimpleNamespace(unet=nn.Module())
        pipe.unet.down, pipe.unet.norm = [], nn.LayerNorm(512)
        for _ in range(12):
            pipe.unet.down.append(ready(nn.Linear(512, 512)))
        for _ in range(30):
            ready([pipe.unet.norm(layer(mx.ones((256, 512)))[:1]) for layer in pipe.unet.down[:1]])
            ready([layer(mx.ones(512)) for layer in pipe.unet.down])
    report = recording.report
    assert report.notes == []
    (row,) = (row for row in report.peak.held if "pipe" in row.holder)
    assert row.holder.endswith("pipe.unet") and "test_screen.py" in row.site


def test_the_totals_have_the_peak_of_the_report():
    def main():
        x = mx.arange(2000.0)
        for i in range(30):
            (x + i).sum().item()
        (x[:, None] * x).sum().item()

    mx.reset_peak_memory()
    with pa.record() as recording:
        main()
    assert recording.report.totals.peak_bytes == recording.report.peak.bytes > 15 * MIB


@pytest.fixture
def two_runs():
    model, x = ready([nn.Linear(4, 2048), mx.ones((1024, 4))])
    for name, rows in (("low", 512), ("high", 1024)):
        mx.reset_peak_memory()
        with pa.record(name):
            model(x[:rows]).max().item()


def test_diff_names_what_raised_the_peak(two_runs):
    title, cause, *_ = command("diff", "low", "high").stdout.splitlines()
    assert title.startswith("Peak") and "+4.0 MiB" in title
    assert "+4.0 MiB  AddMM float32 1024x2048 in model" in cause
    peak = json.loads(command("diff", "--json", "high", "low").stdout)["peak"]
    assert peak["causes"][0]["bytes"] == -4 * MIB and peak["earlier_bytes"] > peak["later_bytes"]


@pytest.mark.parametrize(
    ("files", "limit", "status"),
    [
        ("low high", "0.5%", 1),
        ("low high", " 110 % ", 0),
        ("low high", "3 mib", 1),
        ("low high", "5MB", 0),
        ("low low", "0", 0),
        ("high low", "0%", 0),
        ("low high", "ten%", 2),
    ],
)
def test_fail_on_rise(two_runs, files, limit, status):
    result = command("diff", *files.split(), "--fail-on-rise", limit)
    assert result.returncode == status and result.stderr.count("\n") == bool(status)


def test_for_snapshots_a_rise_in_active_memory_fails_too():
    ready(mx.arange(4 * MIB))
    pa.snapshot().save("before")
    kept = plain_megabyte()
    pa.snapshot().save("after")
    assert command("diff", "before", "after", "--fail-on-rise", kept.nbytes // 2).returncode == 1


def on_path(text):
    (file := Path("bin", "some.tool")).parent.mkdir()
    file.write_text(text)
    file.chmod(0o755)
    return os.environ | {"PATH": f"{file.parent.absolute()}:{os.environ['PATH']}"}


@pytest.mark.parametrize(
    "start",
    [
        f"#!{sys.executable}",
        "#!/usr/bin/env python3",
        f"#!/bin/sh\n'''exec' \"{sys.executable}\" \"$0\" \"$@\"\n' '''",
    ],
    ids=["pip", "env", "long path"],
)
def test_a_python_command_runs_from_path(start):
    env = on_path(f"{start}\nimport sys; print(sys.argv)")
    result = pyarray("run", "some.tool", "-v", env=env)
    assert result.stdout == f"{[str(Path('bin/some.tool').absolute()), '-v']}\n"


@pytest.mark.parametrize(
    ("start", "name", "message"),
    [
        ("#!/bin/sh\necho python", "some.tool", "is not a Python script"),
        ("#!{folder}/bin/python", "some.tool", "belongs to another environment"),
        ("", "absent.tool", "no such command on PATH"),
    ],
)
def test_any_other_command_gets_one_line(tmp_path, start, name, message):
    Path("pyvenv.cfg").touch()
    result = pyarray("run", name, env=on_path(start.format(folder=tmp_path)))
    assert (result.returncode, result.stderr.count("\n")) == (2, 1) and message in result.stderr


def test_a_redacted_snapshot_has_no_key_and_the_same_sizes():
    sessions = {SECRET: plain_megabyte(), "alice": {(31337, SECRET): plain_megabyte()}}
    pa.track(sessions, "sessions")
    (snapshot := pa.snapshot()).save("shared.json", redact=True)
    assert not [
        word for word in ("made", "alice", "31337") if word in Path("shared.json").read_text()
    ]
    shared = pa.load_snapshot("shared.json")
    assert shared.totals == snapshot.totals and shared.holders[0].bytes == 2 * MIB
    assert any("alice" in array.holder for array in snapshot.arrays)


REDACTED = """
import multiprocessing, mlx.core as mx, mlx.nn as nn
users = {"alice": {"history": [], "model": nn.Linear(512, 1024)}}
def work():
    for _ in range(20):
        users["alice"]["history"].append(users["alice"]["model"](mx.ones((256, 512))))  # hunter2
        mx.eval(users)
if __name__ == "__main__":
    (child := multiprocessing.get_context("spawn").Process(target=work)).start()
    child.join()
    work()
"""


@pytest.mark.once
def test_a_redacted_run_has_no_key_or_source_in_any_file_or_report():
    Path("job.py").write_text(REDACTED)
    report = pyarray("run", "--redact", "--children", "-v", "-o", "run.jsonl", "job.py").stderr
    assert report.count("held by  users[*][*][*]") == 2
    texts = [report, *map(Path.read_text, Path().glob("run*.jsonl"))]
    assert len(texts) == 3 and not any("alice" in text or "hunter2" in text for text in texts)


EVERY_OUTPUT = """
import os, signal, sys, threading, structlog, mlx.core as mx, pyarray as pa
key = "_".join(["sk", "private"])
chats = pa.track({key: [mx.ones(1 << 18) + 1]}, "chats")  # hunter2
assert key in chats[key][0].name
mx.eval(chats)

def everything():
    pa.log_arrays()
    pa.log_arrays(holders=True)
    print(pa.why(chats[key][0]), pa.snapshot(), pa.snapshot().arrays)
    with pa.budget("1 KiB", soft=True):
        pass
    for options in ({}, {"fit": True}):
        try:
            with pa.budget("2.5 MiB", **options):
                mx.eval(large := mx.arange(1 << 20))
        except pa.MemoryBudgetError as error:
            print(error, error.snapshot.holders)
        large = None

everything()
structlog.configure(processors=[structlog.processors.JSONRenderer()])
everything()
pa.snapshot().save("snapshot.json")
os.kill(os.getpid(), signal.SIGUSR1)
for _ in range(20):
    chats[key].append(chats[key][0] + 1)
    mx.eval(chats)
print(pa.free(chats[key][0]).freed)
chats[key][0].sum()
"""


@pytest.mark.once
@pytest.mark.parametrize("redacts", [False, True])
def test_a_planted_key_is_in_no_kind_of_output_of_a_redacted_run(redacts):
    Path("job.py").write_text(EVERY_OUTPUT)
    options = ["--redact"] * redacts + ["--json", "-o", "run.jsonl"]
    result = pyarray("run", *options, "job.py")
    lines = (result.stdout + result.stderr).splitlines()
    kinds = ["pyarray.array", "pyarray.holder", "Holder(", "HeldArray(", "FreedArrayError"]
    kinds += ["pyarray.report", " array  chats"]
    outputs = ["".join(line for line in lines if kind in line) for kind in kinds]
    outputs += [Path(name).read_text() for name in ("run.jsonl", "snapshot.json")]
    assert all(outputs) and ["private" in text for text in outputs] == [not redacts] * len(outputs)
    assert not redacts or "private" not in "".join(lines)


def test_a_stored_idle_holder_opens_whole():
    result = command("show", "--json", ROOT / "tests" / "samples" / "recording-2-stacks-idle.jsonl")
    (held,) = json.loads(result.stdout)["idle"]
    assert (held["holder"], held["bytes"], held["site"]) == ("kept[*]", 4 * MIB, "job.py:4")
