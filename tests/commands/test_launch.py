"""A program under `pyarray run` imports, forks and ends as it does under `python`."""

import importlib.machinery
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support.backend import ON_GPU
from support.processes import pyarray, python

pytestmark = pytest.mark.interpreter

LEAK = """
import mlx.core as mx
history = []
for _ in range(20):
    history.append(mx.arange(1 << 18))
    mx.eval(history)
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def job(source):
    Path("job.py").write_text(textwrap.dedent(source))
    return "job.py"


def same_as_python(source, *flags):
    """Returns the watched run."""
    theirs, ours = python(job(source), timeout=120), pyarray("run", *flags, "job.py", timeout=120)
    assert (ours.returncode, ours.stdout) == (theirs.returncode, theirs.stdout), ours.stderr
    return ours


UNTOUCHED = """
import os, sys
loaded = lambda: [name for name in ("mlx", "numpy", "structlog") if name in sys.modules]
print(loaded())
import mlx.core as mx
print(loaded(), mx.get_peak_memory(), type(mx.__spec__.loader).__name__, vars(mx.__loader__).keys())
print(mx.ones(3).sum().item(), "numpy" in sys.modules)
os.environ["MLX_DISABLE_COMPILE"] = "1"
print(mx.compile(lambda x: x * x.sum().item())(mx.ones(3)).tolist())
"""


@pytest.mark.parametrize("flags", [[], ["--budget", "--strict"]])
def test_nothing_of_mlx_or_numpy_is_touched_before_the_program_does(flags):
    assert same_as_python(UNTOUCHED, *flags).stdout.endswith("[3.0, 3.0, 3.0]\n")


def test_nor_is_it_in_a_child():
    Path("child.py").write_text(UNTOUCHED)
    source = "import subprocess, sys; subprocess.run([sys.executable, 'child.py'], check=True)"
    result = same_as_python(source, "--children")
    assert result.returncode == 0 and "pyarray, child " in result.stderr


def test_importing_the_package_or_its_plugin_loads_no_mlx():
    code = """
        import sys, pyarray as pa, pyarray._testing.plugin
        missing, has_any = set(pa.__all__) - set(dir(pa)), hasattr(pa, "absent")
        print(missing, has_any, {"mlx", "numpy"} & set(sys.modules))
        """
    assert python("-c", textwrap.dedent(code)).stdout == "set() False set()\n"


@pytest.mark.parametrize(
    "first",
    [
        "import pyarray as pa; pa.scope",
        "import pyarray.core",
        "from pyarray._probe import probe",
        "import importlib.util; importlib.util.find_spec('mlx.core')",
        "import threading; (t := threading.Thread(target=__import__, args=['mlx.nn'])).start()",
    ],
)
@pytest.mark.once
def test_it_arms_however_mlx_comes_in(first):
    result = pyarray("run", job(first + LEAK))
    assert result.returncode == 0 and "growing_container  +20.0 MiB" in result.stderr


def test_the_first_call_is_already_watched_and_within_the_budget():
    source = "import mlx.core as mx\nx = mx.array(memoryview(bytes(16 << 20)))\nprint('went on')"
    result = pyarray("run", "--budget", "8 MiB", job(source))
    assert (result.returncode, result.stdout) == (1, "") and "MemoryBudgetError" in result.stderr
    source = "import mlx.core as mx\nx = mx.arange(1 << 22)\ny = x.sum()\ndel x\nmx.eval(y)"
    assert "Arange int32 4194304 at job.py:2" in pyarray("run", job(source)).stderr


@pytest.mark.parametrize("in_a_child", [False, True])
def test_the_program_may_have_a_module_of_any_standard_name(in_a_child):
    Path("app").mkdir()
    code = "import sys, mlx.core; print(*sys.modules)"
    needed = {name.partition(".")[0] for name in python("-c", code).stdout.split()}
    needed.add("distutils")  # setuptools steps in for that one.
    names = sorted(
        name
        for name in sys.stdlib_module_names - needed - set(sys.builtin_module_names)
        if not importlib.machinery.FrozenImporter.find_spec(name)
    )
    for name in names:
        Path("app", f"{name}.py").write_text(f"MINE = True; print('ran {name}')")
    early, late = names[::2], names[1::2]
    source = f"[__import__(n).MINE for n in {early}]\n{LEAK}\n[__import__(n).MINE for n in {names}]"
    Path("app/job.py").write_text(source)
    parent = "import subprocess, sys; subprocess.run([sys.executable, 'app/job.py'])"
    result = pyarray("run", *(["--children", job(parent)] if in_a_child else ["app/job.py"]))
    assert result.stdout.splitlines() == [f"ran {name}" for name in early + late], result.stderr
    assert "growing_container  +20.0 MiB" in result.stderr and "app/job.py:6" in result.stderr


def test_a_module_in_the_working_folder_does_not_break_the_command():
    for name in ("argparse", "json", "inspect"):
        Path(f"{name}.py").write_text("MINE = True")
    result = same_as_python(f"{LEAK}import json; print(json.MINE)", "--json")
    assert result.stdout == "True\n" and '"kind":"growing_container"' in result.stderr


@pytest.mark.skipif(ON_GPU, reason="a forked child cannot use its parent's GPU")
def test_a_parent_that_has_evaluated_nothing_can_fork_workers():
    source = """
        import multiprocessing, mlx.core as mx, mlx.nn as nn
        model = nn.Sequential(*[nn.Linear(8, 8) for _ in range(10)])
        def work(_):
            return mx.isfinite(model(mx.ones(8))).all().item()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.map_async(work, [1]).get(60))
        """
    assert same_as_python(source).stdout == "[True]\n"


def test_failed_work_is_the_programs_to_find_or_to_ignore():
    source = """
        import threading, mlx.core as mx
        def failing():
            mx.async_eval(y := mx.linalg.inv(mx.zeros((3, 3)), stream=mx.cpu))
            return y
        # `async_eval` itself may raise on MLX's main thread: in 0.32.4, the first to evaluate.
        mx.eval(mx.ones(1) + 1)
        def main():
            y = failing()
            [mx.array(i).item() for i in range(8)]
            try:
                y.tolist()
            except RuntimeError:
                print("handled")
            failing()
        threading.Thread(target=main).start()
        """
    result = same_as_python(source)
    assert (result.returncode, result.stdout) == (0, "handled\n") and "pyarray: " in result.stderr


@pytest.mark.once
def test_under_gevent_no_other_greenlet_runs_inside_an_evaluation():
    source = """
        from gevent import monkey; monkey.patch_all()
        import gevent, mlx.core as mx
        log, total = [], mx.array(0.0)
        other = gevent.spawn(log.append, "other")
        for _ in range(100_000):
            total = -total
        mx.eval(mx.ones(3) + 1)
        log.append("main")
        other.join()
        print(log)
        """
    assert same_as_python(source).stdout == "['main', 'other']\n"


@pytest.mark.parametrize(
    "ending",
    ["sys.exit(0.0)", "sys.exit(False)", "import numpy; sys.exit(numpy.int64(0))", "1 / 0"],
)
def test_the_exit_code_and_the_last_error_are_pythons(ending):
    source = f"""
        import atexit, sys
        last = lambda: [type(getattr(sys, f"last_{{n}}", 0)) for n in ("value", "traceback", "exc")]
        atexit.register(lambda: print(last()))
        {ending}
        """
    assert "pyarray: No lasting growth" in same_as_python(source).stderr


def broken_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 2)


BREAKAGES = {
    "broken pipe": (broken_pipe, "pass"),
    "deadly pipe": (broken_pipe, "signal.signal(signal.SIGPIPE, signal.SIG_DFL)"),
    "no stderr": (lambda: os.close(2), "mine = open('mine', 'w')"),
    "no stdout": (lambda: os.close(1), "pass"),
    "a report that fails": (None, "sys.modules['pyarray._commands.run.summary'] = None"),
}


@pytest.mark.parametrize(("prepare", "line"), BREAKAGES.values(), ids=BREAKAGES)
@pytest.mark.once
def test_the_exit_code_survives_a_report_that_cannot_be_written(prepare, line):
    command = [sys.executable, "-m", "pyarray", "run", "--fail-on-leak", "job.py"]
    options = {"preexec_fn": prepare, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    for code in (0, 3):
        job(f"import signal, sys, mlx.core\n{line}\nsys.exit({code})")
        assert subprocess.run(command, **options).returncode == code
    assert not os.path.exists("mine") or Path("mine").read_text() == ""
