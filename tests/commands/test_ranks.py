import json
import os

import pytest
from support.memory import MIB, about, plain_megabyte
from support.processes import on_two_ranks, pyarray

import pyarray as pa

SCRIPT = """
import json, mlx.core as mx, pyarray as pa
rank, history = mx.distributed.init().rank(), []
with pa.record("run.jsonl"):
    for _ in range(20):
        total = mx.distributed.all_sum(mx.random.uniform(shape=(512, 512)))
        mx.eval(total)
        history += [total] * rank
        pa.mark()
del total
pa.log_arrays(limit=0)
with open(f"totals{rank}.json", "w") as file:
    json.dump([dict(totals) for totals in pa.gather_memory()], file)
"""


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    result = on_two_ranks(folder := tmp_path_factory.mktemp("ranks"), SCRIPT)
    assert (folder / "totals1.json").exists(), result.stderr
    return folder, result.stderr


# Rank 1 sends only once rank 0, which has posted its `recv`, has gone through a scope and a sweep.
POSTED = """
import mlx.core as mx, pyarray as pa
if mx.distributed.init().rank():
    open("go").read()
    mx.eval(mx.distributed.send(mx.array([7]), 0))
else:
    mx.async_eval(received := mx.distributed.recv((1,), mx.int32, 1, stream=mx.new_stream(mx.cpu)))
    for i in range(20):
        with pa.scope(include_untracked=True):
            mx.eval(x := mx.ones(4) + i)
    pa.track(x := mx.ones(4)), pa.sweep(), pa.live_arrays()
    open("go", "w").close()
    print("received", received.item())
"""


def test_a_posted_recv_deadlocks_neither_a_run_nor_a_scope(tmp_path):
    os.mkfifo(tmp_path / "go")
    result = on_two_ranks(tmp_path, POSTED, "-m", "pyarray", "run")
    assert "received 7" in result.stdout, result.stderr


def test_every_rank_gets_every_ranks_totals_and_logs_its_own(launched):
    folder, log = launched
    first, second = (json.loads((folder / f"totals{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    assert [(t["rank"], t["held_bytes"]) for t in first] == [(0, about(0)), (1, about(20 * MIB))]
    assert "rank=0" in log and "rank=1" in log


def test_show_and_report_point_to_the_rank_that_leaks(launched):
    folder, _ = launched
    result = pyarray("show", "--fail-on-leak", "run.rank1.jsonl", "run.rank0.jsonl", cwd=folder)
    assert result.returncode == 1
    assert result.stdout.startswith("Of 2 ranks, rank 1 grows.\n")
    assert "held by  history[*]" in result.stdout
    report = json.loads(pyarray("show", "--json", "run.jsonl", cwd=folder).stdout)
    assert (report["growing"], [r["rank"] for r in report["ranks"]]) == ([1], [0, 1])
    assert pyarray("report", "run.jsonl", cwd=folder).returncode == 0
    assert "Of 2 ranks, rank 1 grows." in (folder / "report.html").read_text()


def test_a_name_that_has_the_rank_in_it_is_used_as_given(tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_RANK", "3")
    for name in ("run-3.jsonl", "run-13.jsonl"):
        with pa.record(tmp_path / name) as recording:
            pa.mark()
    assert sorted(os.listdir(tmp_path)) == ["run-13.rank3.jsonl", "run-3.jsonl"]
    assert recording.report.rank == 3


def test_one_process_is_a_group_of_one():
    kept = plain_megabyte()
    (totals,) = pa.gather_memory()
    assert (totals.rank, totals.held_bytes) == (0, about(kept.nbytes))


# Rank 0 has room for MLX's own order. Left to itself, a plan would take the sums in another.
UNEQUAL = """
import mlx.core as mx, pyarray as pa
rank = mx.distributed.init().rank()
def loss(weights):
    x = mx.linspace(0, 1 + rank, 1 << 16)
    for weight in weights:
        x = mx.sin(x * weight)
    return x.sum()
def step():
    gradients = mx.grad(loss)([mx.array(1 + i / 99) for i in range(40)])
    gradients = gradients[::2] + gradients[1::2]
    mx.eval(sums := [mx.distributed.all_sum(gradient) for gradient in gradients])
    return [each.item() for each in sums]
expected = step()
for budgets in [(99, 3), (3, 9)]:
    mx.reset_peak_memory()
    with pa.budget(budgets[rank] << 20, fit=True):
        print("same", step() == expected and mx.get_peak_memory() <= budgets[rank] << 20)
"""


def test_ranks_with_different_budgets_keep_their_collectives_in_one_order(tmp_path):
    result = on_two_ranks(tmp_path, UNEQUAL)
    assert result.stdout.count("same True") == 4, result.stderr


ONE_CUTS = """
import mlx.core as mx, pyarray as pa
rank = mx.distributed.init().rank()
def step():
    x, sums = mx.arange(1024) + rank, []
    for i in range(6):
        x = mx.distributed.all_sum((x[:, None] * x % (97 + i)).max(1) + x % 7)
        sums.append(mx.distributed.all_sum(mx.arange(1024) * i))
    return mx.stack([x, *sums]).tolist()
expected = step()
for budgets in [(99, 1), (1, 2)]:
    mx.reset_peak_memory()
    with pa.budget(budgets[rank] << 20, chunk=True):
        print("same", step() == expected and mx.get_peak_memory() <= budgets[rank] << 20)
"""


def test_ranks_that_cut_differently_keep_their_collectives_in_one_order(tmp_path):
    result = on_two_ranks(tmp_path, ONE_CUTS)
    assert result.stdout.count("same True") == 4, result.stderr
