"""mlx-lm's own commands, unmodified, on a model of twice their budget."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.language_model import VOCABULARY, serving, write
from support.processes import pyarray, python

COMMANDS = [
    "generate --model model --prompt w1 --max-tokens 6",
    "lora --model model --train --data data --iters 2 --batch-size 1 --max-seq-length 24 "
    "--val-batches 1 --num-layers 3 --adapter-path {0}/adapters",
    "fuse --model model --adapter-path {0}/adapters --save-path {0}/fused",
    "convert --hf-path model --mlx-path {0}/quantized -q --q-bits 8",
    "fuse --model {0}/quantized --adapter-path {0}/adapters --save-path {0}/fused_quantized",
]
# All in one process, since importing mlx-lm takes longer than they do.
SCRIPT = f"""
import gc, sys, mlx_lm.cli
folder = sys.argv[1]
for command in {COMMANDS}:
    sys.argv[1:] = command.format(folder).split()
    mlx_lm.cli.main()
    gc.collect()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("larger_model")
    write(folder, num_hidden_layers=8, intermediate_size=1024, num_key_value_heads=1)
    return folder


def report_in(stderr):
    return json.loads(next(line for line in stderr.splitlines() if '"pyarray.report"' in line))


def test_commands_give_identical_files_and_the_server_the_same_text(folder):
    budget = (folder / "model" / "model.safetensors").stat().st_size // 2
    launcher = ["run", "--json", "--offload", "--budget", budget]
    (folder / "all.py").write_text(SCRIPT)
    plain = python("all.py", "plain", cwd=folder)
    offloaded = pyarray(*launcher, "all.py", "offloaded", cwd=folder)
    assert plain.returncode == offloaded.returncode == 0, plain.stderr + offloaded.stderr
    text, same_text = (each.stdout.split("==========")[1].split() for each in (plain, offloaded))
    assert text == same_text and len(text) == 6
    files = sorted(
        path.relative_to(folder / "plain") for path in folder.glob("plain/*/*.safetensors")
    )
    assert len(files) == 4
    for name in files:
        assert (folder / "plain" / name).read_bytes() == (folder / "offloaded" / name).read_bytes()
    reports = [report_in(offloaded.stderr)]

    command = ["-m", "pyarray", *launcher, "-m", "mlx_lm", "server"]
    prompts = ["w1", *(" ".join(VOCABULARY[i : i + 9]) for i in range(2, 7)), "w1"]
    with (
        ThreadPoolExecutor(1) as reader,
        serving(folder, command, "--prompt-cache-size", 1) as (server, ask),
    ):
        stderr = reader.submit(server.stderr.read)
        answers = ask(prompts, clients=2, max_tokens=6)
        server.terminate()
        reports.append(report_in(stderr.result(120)))
    assert answers[0].split() == answers[-1].split() == text
    for report in reports:
        assert report["findings"] == [] and report["refusal"] is None
        assert report["totals"]["peak_bytes"] <= budget < report["peak"]["offloaded"]["read_bytes"]
