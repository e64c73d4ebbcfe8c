import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support.memory import MIB, about, plain_megabyte
from support.processes import ROOT, command, pyarray, python, with_python_path

import pyarray as pa

SAMPLES = ROOT / "tests" / "samples"
PRELUDE = """\
import os, sys, time
import mlx.core as mx
def block():
    array = mx.random.uniform(shape=(512, 512))
    mx.eval(array)
    return array
"""
LEAK = "history = []\nfor _ in range(20):\n    history.append(block())\n"


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(body):
        Path("job.py").write_text(PRELUDE + textwrap.dedent(body))
        return "job.py"

    return write


def report_of(*args):
    result = pyarray("run", "--json", *args)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stderr.splitlines()[-1])


@pytest.mark.parametrize("program", [["job.py"], ["-m", "job"], ["."]])
@pytest.mark.parametrize(
    "ending",
    ["pass", "sys.exit(3)", "sys.exit('bye')", "1 / 0", "raise KeyboardInterrupt", "def ("],
)
@pytest.mark.interpreter
def test_run_behaves_as_python_does(script, program, ending):
    script(
        f"""
        import atexit, threading
        atexit.register(print, "at exit")
        threading.Thread(target=lambda: threading.main_thread().join() or print("later")).start()
        print(__name__, __file__, __package__, sys.argv, sys.path[0], input(), sorted(globals()))
        print(sys.modules["__main__"].block is block)
        {ending}
        """
    )
    Path("__main__.py").write_text(Path("job.py").read_text())
    arguments = [*program, "-o", "--json", "--", "-m", "a b"]
    theirs, ours = python(*arguments, input="hi\n"), pyarray("run", *arguments, input="hi\n")
    assert (ours.returncode, ours.stdout) == (theirs.returncode, theirs.stdout)
    assert "pyarray: No lasting growth" in ours.stderr
    assert set(theirs.stderr.splitlines()) <= set(ours.stderr.splitlines())
    assert "_commands" not in ours.stderr


def test_the_installed_command_reports_after_an_exception(script):
    installed = Path(sys.executable).with_name("pyarray")
    result = subprocess.run(
        [installed, "run", script(LEAK + "1 / 0")], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "growing_container  +20.0 MiB" in result.stderr
    assert "held by  history[*]" in result.stderr
    assert "made at  job.py:4" in result.stderr
    assert "Still held at exit: 20.0 MiB active" in result.stderr


def test_fail_on_leak_and_ignore(script):
    assert pyarray("run", script(LEAK)).returncode == 0
    assert pyarray("run", "--fail-on-leak", "job.py").returncode == 1
    assert pyarray("run", "--fail-on-leak", "--ignore", "history", "job.py").returncode == 0


def test_growth_that_was_given_back_is_transient(script):
    body = """
        def request():
            cache = []
            for _ in range(12):
                cache.append(block())
        request()
        for _ in range(30):
            block()
        """
    report = report_of(script(body))
    assert report["findings"] == []
    assert report["transient"][0]["holder"] == "request() -> cache[*]"


def test_a_model_that_is_loaded_and_then_used_is_no_finding(script):
    body = """
        layers = [block() for _ in range(10)]
        for _ in range(100):
            x = block()
        """
    assert report_of(script(body))["findings"] == []


@pytest.mark.parametrize(("let_go", "findings"), [(True, 1), (False, 0)])
def test_in_version_1_a_gap_before_the_end_is_no_plateau_unless_seen(tmp_path, let_go, findings):
    lines = [json.loads(line) for line in (SAMPLES / "recording-1.jsonl").read_text().splitlines()]
    first, *_, last = (line["sample"] for line in lines if "sample" in line)
    ending = {"seconds": last["seconds"] + 0.04, "step": last["step"], "worked": True}
    lines.append({"sample": (first if let_go else last) | ending | {"released": let_go}})
    (path := tmp_path / "r.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert len(json.loads(command("show", "--json", path).stdout)["findings"]) == findings


@pytest.mark.parametrize("kept", ["block()", "{'audio': block()}"])
@pytest.mark.parametrize(
    ("then", "kind"),
    [("await asyncio.Event().wait()", "suspended_frame"), ("1 / 0", "held_exception")],
)
@pytest.mark.interpreter
def test_tasks_are_blamed_as_they_grew_not_as_they_were_cancelled(script, kept, then, kind):
    body = f"""
        import asyncio, logging
        tasks = set()
        async def serve():
            kept = {kept}
            await asyncio.sleep(0)
            {then}
        async def main():
            for _ in range(24):
                tasks.add(asyncio.create_task(serve()))
                await asyncio.sleep(0)
        logging.disable()  # Or asyncio logs the failed tasks at exit.
        asyncio.run(main())
        """
    assert [finding["kind"] for finding in report_of(script(body))["findings"]] == [kind]


def test_a_leak_on_a_worker_thread_is_found(script):
    body = """
        import threading
        def work():
            history = []
            for _ in range(40):
                history.append(block())
        threading.Thread(target=work).start()
        """
    (finding,) = report_of(script(body))["findings"]
    assert (finding["holder"], finding["site"]) == ("thread * -> work() -> history[*]", "job.py:4")


def test_scopes_free_as_usual_under_run(script):
    body = """
        import pyarray as pa
        history, weight = [], block()
        for i in range(300):
            with pa.scope(include_untracked=True) as scope:
                history.append(weight + i)
                mx.eval(history[-1])
            assert (len(scope.result.freed), scope.result.skipped) == (1, ()), scope.result
        assert 0 <= weight.min().item() < 1
        """
    assert report_of(script(body))["findings"] == []


def test_a_forked_child_leaves_the_report_to_its_parent(script):
    result = pyarray("run", "-o", "r.jsonl", script("if os.fork():\n    os.wait()\n"))
    assert result.stderr.count("pyarray:") == 1
    assert command("show", "r.jsonl").returncode == 0


def test_a_killed_process_leaves_a_recording_that_explains_it(script):
    result = pyarray("run", "-o", "r.jsonl", script(LEAK + "os.kill(os.getpid(), 9)"))
    assert result.returncode == -signal.SIGKILL
    shown = command("show", "--fail-on-leak", "r.jsonl")
    assert (shown.returncode, shown.stderr) == (1, "")
    assert "growing_container" in shown.stdout and "history[*]" in shown.stdout


def test_a_signal_logs_live_memory_and_ctrl_c_ends_with_a_report(script):
    # Short sleeps, since Python sleeps through a signal that comes just before one.
    script("weights = block()\nprint('ready', flush=True)\nfor _ in range(6000): time.sleep(0.01)")
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell that runs the tests in the background has them ignore SIGINT.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen([sys.executable, "-m", "pyarray", "run", "job.py"], **options) as server:
        assert server.stdout.readline() == "ready\n"
        server.send_signal(signal.SIGUSR1)
        assert [server.stderr.readline().split()[-1] for _ in range(2)] == ["name", "weights"]
        assert server.poll() is None
        server.send_signal(signal.SIGINT)
        assert 0 <= (text := server.stderr.read()).find("pyarray, so far:") < text.find("pyarray:")
    assert server.returncode == -signal.SIGINT


def test_record_and_mark_from_code(tmp_path):
    history, before = [], (sys.gettrace(), signal.getsignal(signal.SIGTERM))
    pa.mark("nothing is recording")
    with pa.record(tmp_path / "r.jsonl") as recording:
        for i in range(20):
            history.append(plain_megabyte())
            pa.mark(f"step {i}")
    assert (sys.gettrace(), signal.getsignal(signal.SIGTERM)) == before
    (finding,) = recording.report.findings
    assert finding.bytes_per_step == about(MIB)
    assert '"mark":"step 19"' in (tmp_path / "r.jsonl").read_text()
    assert command("show", tmp_path / "r.jsonl").stdout == f"{recording.report}\n"


def test_a_program_that_watches_itself_can_be_run(script):
    body = """
        import pyarray as pa
        history = []
        with pa.record() as inner:
            for _ in range(20):
                history.append(block())
        found = pa.find_leaks(lambda: history.append(block()))
        assert inner.report.findings[0].holder == found.findings[0].holder == "history[*]"
        """
    assert [f["holder"] for f in report_of(script(body))["findings"]] == ["history[*]"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a full device")
def test_a_full_disk_does_not_break_the_program():
    with pytest.warns(UserWarning, match="stopped writing"), pa.record("/dev/full") as recording:
        plain_megabyte()
    assert recording.report.findings == []


def test_stored_files_show_and_diff():
    recording, snapshot = SAMPLES / "recording-1.jsonl", SAMPLES / "snapshot-1.json"
    (finding,) = json.loads(command("show", "--json", recording).stdout)["findings"]
    assert (finding["kind"], finding["holder"]) == ("growing_container", "history[*]")
    assert (finding["bytes_per_step"], finding["site"]) == (MIB, "job.py:5")
    assert "3.0 MiB        3 arrays  history[*]" in command("show", snapshot).stdout
    assert "+5.0 MiB       +5 arrays  history[*]" in command("diff", snapshot, recording).stdout


def test_a_cut_off_last_line_is_a_warning_and_a_damaged_middle_a_refusal(tmp_path):
    lines = (SAMPLES / "recording-1.jsonl").read_text().splitlines()
    (tmp_path / "cut").write_bytes("\r\n".join(lines).encode("utf-8-sig")[:-40])
    result = command("show", tmp_path / "cut")
    assert (result.returncode, "growing_container" in result.stdout) == (0, True)
    assert "is cut off" in result.stderr
    (tmp_path / "damaged").write_text("\n".join([*lines[:2], "{", *lines[2:]]))
    assert "line 3 is damaged" in command("show", tmp_path / "damaged").stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "Name a program"),
        (["run", "missing.py"], "missing.py"),
        (["run", "-o", "job.py", "job.py"], "would overwrite the script"),
        (["run", "-o", "missing/r.jsonl", "job.py"], "missing/r.jsonl"),
        (["show", "job.py"], "not a pyarray snapshot or recording"),
        (["show", "."], "not a regular file"),
        (["diff", "missing", "job.py"], "missing"),
    ],
)
def test_mistakes_get_one_line(script, arguments, message):
    script("print('ran')")
    result = (pyarray if "run" in arguments else command)(*arguments)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


WARMING = """\
import mlx.core as mx
cache = []
for _ in range(8):
    cache.append(mx.random.normal((512, 512)))
    mx.eval(cache[-1])
"""


def test_the_pyarray_command_itself_is_not_taken_for_the_users_code(tmp_path):
    """A library's cache that is still filling is a leak only if a line of the user's led to it."""
    (library := tmp_path / "site-packages").mkdir()
    (library / "warming.py").write_text(WARMING)
    (launcher := tmp_path / "pyarray").write_text("from pyarray._commands.cli import main; main()")
    printed = python(launcher, "run", "-m", "warming", cwd=library).stderr
    assert "No lasting growth" in printed and "at warming.py:5\n" in printed


def test_nor_is_a_command_that_pip_put_in_another_folder(tmp_path):
    (library := tmp_path / "site-packages").mkdir()
    (library / "warming.py").write_text(WARMING)
    wrapper = "import sys\nsys.argv[0] = 'warm'\nsys.exit(not __import__('warming'))"
    (tmp_path / "warm").write_text(wrapper)
    printed = pyarray("run", tmp_path / "warm", env=with_python_path(library)).stderr
    assert "No lasting growth" in printed and "at warming.py:5\n" in printed


@pytest.mark.parametrize("installed", ["warming.py", "warming/__main__.py"])
def test_a_library_is_told_from_the_users_code_in_any_folder(tmp_path, installed):
    """As `pip install --target` leaves it, here beside a file of the user's."""
    files = {
        installed: WARMING,
        "warming-1.0.dist-info/RECORD": f"warming-1.0.dist-info/RECORD,,\r\n{installed},,\r\n",
        "mine.py": WARMING,
    }
    for name, text in files.items():
        (file := tmp_path / "vendor" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    (tmp_path / "vendor" / "unreadable-1.0.dist-info" / "RECORD").mkdir(parents=True)
    options = {"cwd": tmp_path, "env": with_python_path(tmp_path / "vendor")}
    printed = pyarray("run", "-m", "warming", **options).stderr
    assert "No lasting growth" in printed and f"at {installed}:5\n" in printed
    printed = pyarray("run", "-m", "mine", **options).stderr
    assert "growing_container" in printed and "vendor/mine.py:4" in printed


def test_show_fails_on_a_leak_in_either_of_two_recordings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, keeps in (("leaks.jsonl", True), ("clean.jsonl", False)):
        history = []
        with pa.record(name):
            for _ in range(20):
                history = [*history * keeps, plain_megabyte()]
    for names in (["leaks", "leaks"], ["clean", "leaks"], ["leaks", "clean"], ["clean", "clean"]):
        result = command("show", "--fail-on-leak", *(f"{name}.jsonl" for name in names))
        assert result.returncode == ("leaks" in names)
        assert result.stderr.count("leaks.jsonl has a finding") == names.count("leaks")
