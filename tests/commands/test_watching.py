"""Programs that do not end by themselves: signals, children, `show --follow` and `attach`."""

import json
import os
import pty
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.backend import ON_GPU
from support.processes import ROOT, command, pyarray, with_python_path

LEAKING = """\
import os, select, signal, sys, threading
import mlx.core as mx
history = []
def leak(times=20):
    for _ in range(times):
        history.append(mx.random.uniform(shape=(512, 512)))
        mx.eval(history[-1])
def idle():
    print("ready", flush=True)
    # Python sleeps through a signal that comes just before a wait with no timeout.
    while not select.select([sys.stdin], [], [], 0.01)[0]:
        pass
    return sys.stdin.readline()
"""
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
RUN = ["-m", "pyarray", "run"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def job(body):
    Path("job.py").write_text(LEAKING + textwrap.dedent(body))
    return "job.py"


@contextmanager
def started(*args, **options):
    with subprocess.Popen(
        [sys.executable, *map(str, args)], text=True, **PIPES | options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def idling(*args):
    with started(*args) as process:
        assert process.stdout.readline() == "ready\n", process.stderr.read()
        yield process


def go_on(process):
    print(file=process.stdin, flush=True)


def reports(text):
    return [json.loads(line) for line in text.splitlines() if '"pyarray.report"' in line]


def holders(report):
    return [finding["holder"] for finding in report["findings"]]


HANDLERS = {
    "none": ("pass", -signal.SIGTERM, ""),
    "exits": ("signal.signal(15, lambda *_: print('mine') or sys.exit(3))", 3, "mine\n"),
    "leaves at once": ("signal.signal(15, lambda *_: os._exit(4))", 4, ""),
    "passes it on": (
        "old = signal.signal(15, lambda *_: (print(old is signal.SIG_DFL, flush=True), "
        "signal.signal(15, old), signal.raise_signal(15)))",
        -signal.SIGTERM,
        "True\n",
    ),
}


@pytest.mark.parametrize(("handler", "status", "output"), HANDLERS.values(), ids=HANDLERS)
@pytest.mark.interpreter
def test_sigterm_gives_a_report_and_ends_the_program_as_it_would_have(handler, status, output):
    body = f"{handler}\nleak()\nidle()\nprint('went on')"
    with idling(*RUN, "--json", job(body)) as server:
        server.terminate()
        (report,) = reports(server.stderr.read())
        assert (server.wait(), server.stdout.read()) == (status, output)
    assert holders(report) == ["history[*]"] and not report["running"]


def test_sigterm_in_the_middle_of_pyarrays_own_work_waits_for_its_end():
    body = """
        from pyarray._cpython.locking import lock
        leak()
        with lock:
            signal.raise_signal(signal.SIGTERM)
            print("still here", flush=True)
        threading.Event().wait()
        """
    result = pyarray("run", "--json", job(body))
    assert (result.returncode, result.stdout) == (-signal.SIGTERM, "still here\n")
    assert holders(reports(result.stderr)[0]) == ["history[*]"]


# No Python runs between these calls, so the signal is noted and its handler has to wait.
TERMINATED_BEFORE = """
    import ctypes, functools, operator
    libc = ctypes.CDLL(None)
    def terminated_before(*call):
        calls = [functools.partial(libc["raise"], 15), functools.partial(*call)]
        list(map(operator.call, calls))
    leak()"""


def test_sigterm_just_before_a_wait_is_not_slept_through():
    body = f"{TERMINATED_BEFORE}\n    terminated_before(os.read, os.pipe()[0], 1)"
    result = pyarray("run", "--json", job(body))
    assert result.returncode == -signal.SIGTERM
    assert holders(reports(result.stderr)[0]) == ["history[*]"]


def test_sigterm_ends_a_program_that_never_comes_back_from_c():
    body = f"""{TERMINATED_BEFORE}
    from pyarray._cpython import final_report
    final_report._PATIENCE_SECONDS = 0
    signal.signal(15, signal.SIG_DFL)
    mutex = ctypes.create_string_buffer(256)
    libc.pthread_mutex_init(mutex, None), libc.pthread_mutex_lock(mutex)
    terminated_before(libc.pthread_mutex_lock, mutex)
    """
    assert pyarray("run", "-o", "run.jsonl", job(body)).returncode == -signal.SIGTERM
    assert "growing_container" in command("show", "run.jsonl").stdout


def test_sigusr1_gives_the_report_so_far_and_leaves_the_last_one_as_it_was():
    job("leak()\nidle()\nleak()")
    with idling(*RUN, "--json", "job.py") as server:
        server.send_signal(signal.SIGUSR1)
        lines = [server.stderr.readline()]
        while not reports(lines[-1]):
            lines.append(server.stderr.readline())
        (last,) = reports(server.communicate("\n")[1])
    (so_far,) = reports(lines[-1])
    assert "history[" in "".join(lines[:-1])
    assert so_far["running"] and holders(so_far) == ["history[*]"]
    (undisturbed,) = reports(pyarray("run", "--json", "job.py", input="").stderr)
    assert last["findings"] == undisturbed["findings"] != so_far["findings"]


POOL = """
    import multiprocessing, subprocess
    if __name__ == "__main__" and sys.argv[1] == "subprocess":
        for code in ("import job; job.leak()", "import job; job.leak(1)", "pass"):
            result = subprocess.run([sys.executable, "-c", code], capture_output=True)
            assert (result.returncode, result.stderr) == (0, b""), result
    elif __name__ == "__main__":
        context = multiprocessing.get_context(sys.argv[1])
        with context.Pool(1) as pool:  # Its end sends SIGTERM.
            pool.apply(leak)
        (child := context.Process(target=leak, args=[1])).start()
        child.join()
        assert child.exitcode == 0
    """


FORK = pytest.param(
    "fork",
    marks=pytest.mark.skipif(sys.platform == "darwin", reason="Metal is unsafe after a fork"),
)


@pytest.mark.parametrize("method", [FORK, "spawn", "forkserver", "subprocess"])
@pytest.mark.interpreter
def test_each_child_that_uses_mlx_gets_a_report_and_a_recording(method):
    options = ["--children", "--json", "--fail-on-leak", "-o", "run.jsonl"]
    result = pyarray("run", *options, job(POOL), method)
    *children, parent = reports(result.stderr)
    leaking, clean = sorted(children, key=lambda report: not report["findings"])
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert holders(leaking)[0].endswith("history[*]") and not clean["findings"]
    assert parent["notes"] == [f"Memory grew in child {leaking['child']}: see above."]
    assert leaking["at_exit"] and clean["at_exit"]
    assert len(list(Path().glob("run*.jsonl"))) == 3
    assert "history[*]" in command("show", f"run.child{leaking['child']}.jsonl").stdout


@pytest.mark.skipif(ON_GPU, reason="a forked child cannot use its parent's GPU")
def test_a_child_that_was_forked_after_an_evaluation_does_not_hang():
    body = """
        leak(1)
        if not os.fork():
            signal.alarm(60)
            batches = [mx.array([1.0]) for _ in range(100)]
            os._exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        """
    result = pyarray("run", "--children", job(body))
    assert result.stdout == "7\n" and "pyarray, child " in result.stderr


@pytest.mark.parametrize("method", [FORK, "subprocess"])
def test_without_the_option_the_report_says_that_children_ran_unwatched(method):
    (report,) = reports(pyarray("run", "--json", job(POOL), method).stderr)
    assert "not watched" in report["notes"][0] and "--children" in report["notes"][0]


def test_a_child_keeps_its_own_sitecustomize_and_gets_the_budget():
    Path("sitecustomize.py").write_text("import sys; sys.mine = True")
    code = "import job, sys; print(sys.mine); job.leak()"
    body = f"import subprocess\nif sys.argv[1:]: subprocess.run([sys.executable, '-c', {code!r}])"
    options = ["--children", "--budget", "8 MiB"]
    result = pyarray("run", *options, job(body), "parent", env=with_python_path("."))
    assert result.stdout == "True\n" and "over the budget of 8.0 MiB" in result.stderr
    assert "pyarray, child " in result.stderr


@pytest.mark.parametrize("is_killed", [False, True])
def test_follow_prints_a_line_for_each_change_and_the_report_at_the_end(is_killed):
    with (
        idling(*RUN, "-o", "run.jsonl", job("leak(1)\nidle()\nleak()\nidle()")) as server,
        started("-m", "pyarray", "show", "--follow", "--fail-on-leak", "run.jsonl") as viewer,
    ):
        assert viewer.stdout.readline().endswith("no lasting growth\n")
        go_on(server)
        line = next(line for line in viewer.stdout if "growing_container" in line)
        assert "fastest history[*] +" in line and "\x1b" not in line
        server.kill() if is_killed else go_on(server)
        assert "  held by  history[*]" in viewer.stdout.read() and viewer.wait() == 1


@pytest.mark.once
def test_follow_draws_on_a_terminal():
    screen, terminal = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "60", "LINES": "30"}
    body = "globals()['[red]\\x1b[2J'] = mx.arange(1 << 22); mx.eval(vars()); idle()"
    with (
        idling(*RUN, "-o", "run.jsonl", job(body)),
        started("-m", "pyarray", "show", "--follow", "run.jsonl", stdout=terminal, env=env),
        open(screen, "rb", buffering=0) as output,
    ):
        os.close(terminal)
        sent = b""
        while b"No lasting growth" not in sent.partition(b"active 16.0 MiB")[2]:
            sent += output.read(4096)
    drawn = sent.decode()
    assert all(part in drawn for part in ("active 16.0 MiB", "█", "Growing fastest", "[red]")), (
        drawn
    )
    assert "\x1b[2J" not in drawn


def test_follow_refuses_what_is_no_recording():
    snapshot = command("show", "--follow", ROOT / "tests" / "samples" / "snapshot-1.json")
    assert snapshot.returncode == 2 and "no timeline" in snapshot.stderr
    assert command("show", "--follow", "absent/run.jsonl").returncode == 2


has_remote_exec = pytest.mark.skipif(not hasattr(sys, "remote_exec"), reason="needs Python 3.14")

TARGET = """
    import ctypes
    from contextlib import suppress
    with suppress(AttributeError):  # Under Linux's Yama, any process of this user may attach.
        ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(-1), 0, 0, 0)
    state = lambda: (list(map(signal.getsignal, range(1, 32))), mx.get_memory_limit())
    before = state()
    idle()
    leak()
    idle()
    from pyarray._probe import probe
    print(probe.is_armed(), state() == before)
    """


def is_watching(guest):
    line = guest.stderr.readline()
    if "permission was denied" in line:
        pytest.skip("this system does not allow attaching")
    return line.startswith("Watching") or pytest.fail(line + guest.stderr.read())


@has_remote_exec
@pytest.mark.interpreter
def test_attach_reports_and_leaves_the_process_as_it_was():
    default = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    options = ["--for", 600, "--json", "-o", "run.jsonl"]
    with (
        idling(job(TARGET)) as target,
        started("-m", "pyarray", "attach", target.pid, *options, **default) as guest,
    ):
        assert is_watching(guest)
        go_on(target)
        assert target.stdout.readline() == "ready\n"
        guest.send_signal(signal.SIGINT)
        (report,) = reports(guest.stdout.read())
        assert target.communicate("\n") == ("False True\n", "")
    assert holders(report) == ["history[*]"] and report["findings"][0]["site"] == "job.py:6"
    assert "history[*]" in command("show", "run.jsonl").stdout


@has_remote_exec
@pytest.mark.parametrize(
    ("flags", "start", "cause"),
    [
        ([], "del sys.modules['mlx.core']", "has not imported MLX"),
        ([], "sys.modules['pyarray'] = None", "pyarray is not installed"),
        (["-X", "disable-remote-debug"], "pass", "remote debugging"),
    ],
)
@pytest.mark.interpreter
def test_attach_says_which_requirement_is_missing(flags, start, cause):
    with idling(*flags, job(f"\n    {start}{TARGET}")) as target:
        result = command("attach", target.pid)
        if "permission was denied" in result.stderr:
            pytest.skip("this system does not allow attaching")
        assert result.returncode == 2 and cause in result.stderr and target.poll() is None


def test_attach_needs_a_new_python_and_a_process():
    result = command("attach", 2**31 - 1)
    cause = "There is no process" if hasattr(sys, "remote_exec") else "needs Python 3.14"
    assert result.returncode == 2 and cause in result.stderr


def test_an_idle_server_shows_an_unload_on_sigusr1_and_to_follow():
    body = "leak(8)\nhistory.clear()\nidle()\nmx.clear_cache()\nidle()"
    with idling(*RUN, "--json", "-o", "run.jsonl", job(body)) as server:
        server.send_signal(signal.SIGUSR1)
        (so_far,) = next(filter(None, map(reports, server.stderr)))
        assert so_far["totals"]["active_bytes"] < 1 << 20
        go_on(server)
        assert server.stdout.readline() == "ready\n"
        with started("-m", "pyarray", "show", "--follow", "--json", "run.jsonl") as viewer:
            (followed,) = reports(viewer.stdout.readline())
    assert followed["running"] and followed["totals"]["active_bytes"] < 1 << 20
