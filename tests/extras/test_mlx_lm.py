"""mlx-lm's own commands, unmodified, raise no false alarm."""

import json
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.language_model import VOCABULARY, serving
from support.memory import MIB
from support.processes import pyarray, run_code

COMMANDS = {
    "generate": "generate --model model --prompt w1 --max-tokens 600 --temp 1 --seed 0",
    "lora": "lora --model model --train --data data --iters 40 --batch-size 1 --num-layers 1",
    "convert": "convert --hf-path model --mlx-path quantized -q",
}


def report_in(stderr):
    return json.loads(next(line for line in stderr.splitlines() if '"pyarray.report"' in line))


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_a_command_has_no_finding(language_model, command):
    result = pyarray("run", "--json", "-m", "mlx_lm", *command.split(), cwd=language_model)
    assert result.returncode == 0, result.stderr
    report = report_in(result.stderr)
    assert report["findings"] == report["idle"] == [] and report["holders"]


def test_generating_in_a_batch_has_no_finding_and_leaves_nothing_idle(language_model, tmp_path):
    (program := tmp_path / "batch.py").write_text(
        "import mlx_lm\n"
        "model, tokenizer = mlx_lm.load('model')\n"
        "prompts = [list(range(2, 40 + i)) for i in range(24)]\n"
        "mlx_lm.batch_generate(model, tokenizer, prompts, max_tokens=6)\n"
    )
    result = pyarray("run", "--json", program, cwd=language_model)
    assert result.returncode == 0, result.stderr
    report = report_in(result.stderr)
    assert report["findings"] == report["idle"] == report["notes"] == [] and report["holders"]


def test_one_soft_launch_of_lora_names_a_budget_that_the_run_meets_with_identical_adapters(
    language_model, tmp_path
):
    (tmp_path / "lora.yaml").write_text("lora_parameters: {rank: 4, scale: 20.0, dropout: 0.1}")

    def train(name, *options):
        command = "lora --model model --train --data data --iters 4 --batch-size 2 --num-layers 2"
        files = ["-c", tmp_path / "lora.yaml", "--adapter-path", tmp_path / name]
        arguments = ["--json", *options, "-m", "mlx_lm", *command.split(), *files]
        result = pyarray("run", *arguments, cwd=language_model)
        assert result.returncode == 0, result.stderr
        adapters = (tmp_path / name / "adapters.safetensors").read_bytes()
        return report_in(result.stderr)["peak"], adapters

    plain, expected = train("plain")
    soft, soft_adapters = train("soft", "--fit", "--soft", "--budget", "100 KiB")
    fitted, adapters = train("fitted", "--fit", "--budget", budget := soft["fit_bytes"])
    assert adapters == soft_adapters == expected
    assert max(soft["bytes"], fitted["bytes"], plain["fit_bytes"]) <= 0.4 * plain["bytes"]
    assert fitted["bytes"] <= budget <= 1.1 * soft["bytes"]


def test_the_stock_server_answers_every_request_after_its_cache_has_filled_a_soft_budget(
    language_model,
):
    prompts = [" ".join(VOCABULARY[i : i + 100]) for i in range(2, 18)]
    prompts.insert(8, " ".join(VOCABULARY[2:]))
    command = ["-m", "pyarray", "run", "--json", "--chunk", "--soft", "--budget", "2 MiB"]
    with (
        ThreadPoolExecutor(1) as reader,
        serving(language_model, [*command, "-m", "mlx_lm", "server"]) as (server, ask),
    ):
        stderr = reader.submit(server.stderr.read)
        texts = ask(prompts, clients=2, max_tokens=4)
        assert ask(prompts[:2], max_tokens=4) == texts[:2]
        server.terminate()
        report = report_in(stderr.result(120))
    assert all(len(text.split()) == 4 for text in texts) and report["refusal"] is None
    assert report["totals"]["active_bytes"] > 2 * MIB and report["peak"]["fitted"]["cuts"]
    assert "pyarray.peak" in stderr.result() and report["findings"] == []


@pytest.mark.parametrize(
    ("requests", "options", "ending", "found"),
    [
        (9, [], signal.SIGINT, 0),
        (11, [], signal.SIGTERM, 0),
        (60, [], signal.SIGTERM, 0),
        (60, ["--prompt-cache-size", 1000], signal.SIGTERM, 1),
    ],
)
def test_the_server_has_a_finding_only_if_its_cache_is_far_from_its_bound(
    language_model, requests, options, ending, found
):
    choices = random.Random(0)
    prompts = [
        " ".join(choices.choices(VOCABULARY[2:], k=choices.randint(5, 200)))
        for _ in range(requests)
    ]
    command = ["-m", "pyarray", "run", "--json", "-m", "mlx_lm", "server"]
    with (
        ThreadPoolExecutor(1) as reader,
        serving(language_model, command, *options) as (server, ask),
    ):
        stderr = reader.submit(server.stderr.read)
        ask(prompts, max_tokens=4)
        server.send_signal(ending)
        report = report_in(stderr.result(120))
    findings = report["findings"]
    assert found or report["idle"] == []
    assert [finding["kind"] for finding in findings] == ["growing_container"] * found
    for finding in findings:
        assert "prompt_cache" in finding["holder"] and finding["holder"].count("[*]") < 5
        assert finding["site"].startswith("mlx_lm/")


GENERATE = """
import mlx.core as mx, pyarray as pa
from mlx_lm.generate import generate_step
from mlx_lm.models import cache, llama
from mlx_lm.perplexity import eval_ppl

def llama_with(**sizes):
    common = dict(hidden_size=16, intermediate_size=16, num_attention_heads=1, rms_norm_eps=1e-5)
    mx.eval(model := llama.Model(llama.ModelArgs("llama", **common, **sizes)))
    return model

def peak_of(work):
    mx.clear_cache(), mx.reset_peak_memory()
    with pa.record() as recording:
        work()
    assert not recording.report.findings
    return recording.report.peak

def generate(**options):
    steps = generate_step(mx.arange(400) % 32, model, max_tokens=2, prefill_step_size=64, **options)
    return peak_of(lambda: list(steps))

model = llama_with(num_hidden_layers=24, head_dim=128, vocab_size=32)
plain = generate()
assert "prompt_cache[*] to 4 bits (in mlx-lm, kv_bits=4 and quantized_kv_start=0" in plain.advice
assert "RotatingKVCache(256)" in plain.advice and "Concatenate" not in plain.advice
quantized = generate(kv_bits=4, quantized_kv_start=0)
assert quantized.bytes < 0.6 * plain.bytes and "kv_bits" not in quantized.advice, quantized
windows = [cache.RotatingKVCache(256) for _ in model.layers]
bounded = generate(prompt_cache=windows)
assert bounded.bytes < 0.8 * plain.bytes, bounded

del windows
model, texts = llama_with(num_hidden_layers=1, vocab_size=4096), mx.arange(516).reshape(4, 129)
results = []
plain = peak_of(lambda: results.append(eval_ppl(model, texts, batch_size=2)))
with pa.budget(plain.chunk_bytes, chunk=True):
    cut = peak_of(lambda: results.append(eval_ppl(model, texts, batch_size=2)))
assert cut.bytes <= plain.chunk_bytes < plain.bytes / 3
assert abs(results[0][0] / results[1][0] - 1) < 1e-5
"""


def test_the_advice_on_its_cache_and_its_perplexity_can_be_followed_with_no_edit():
    run_code(GENERATE)
