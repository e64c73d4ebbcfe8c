"""`pyarray estimate`: its time and memory on large models, and its peak against a real one."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .measure import MODEL, Row, compare, timed

LARGE = {
    "Llama 3 70B": {
        "model_type": "llama",
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": False,
    },
    "a Mamba of 7B": {
        "model_type": "mamba",
        "hidden_size": 4096,
        "intermediate_size": 8192,
        "num_hidden_layers": 64,
        "state_size": 16,
        "conv_kernel": 4,
        "time_step_rank": 256,
        "use_bias": False,
        "use_conv_bias": True,
        "vocab_size": 65024,
    },
}
ESTIMATE = ["-m", "pyarray", "estimate", "--json"]
GENERATE = """
import sys, mlx.core as mx, mlx_lm
model, tokenizer = mlx_lm.load(sys.argv[1])
mlx_lm.generate(model, tokenizer, [i % 1000 for i in range(int(sys.argv[2]))], max_tokens=1)
print(mx.get_peak_memory())
"""


def python(*arguments: object) -> tuple[str, float]:
    """What it printed, and its peak size in MiB."""
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) in (0, 1)
    return output, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def cost_rows(name: str, config: Path) -> Iterator[Row]:
    sizing = [*ESTIMATE, config, "--bits", 4, "--prompt-tokens", 32000, "--memory", "48 GiB"]
    importing = ["-c", "import mlx_lm"]
    work = f"Size {name} at 32,000 tokens, against `import mlx_lm`"
    yield compare(work, timed(lambda: python(*sizing)), timed(lambda: python(*importing)), 4, 5)
    (_, ours), (_, theirs) = python(*sizing), python(*importing)
    yield Row(
        "The same, in memory", ours / theirs, None, f"{ours:.0f} MiB against {theirs:.0f} MiB"
    )


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        for name, settings in LARGE.items():
            (config := Path(folder, "config.json")).write_text(json.dumps(settings))
            yield from cost_rows(name, config)
    for tokens in (257, 1000):
        report, _ = python(*ESTIMATE, MODEL, "--prompt-tokens", tokens)
        ours = json.loads(report)["peak_bytes"] / 2**20
        theirs = int(python("-c", GENERATE, MODEL, tokens)[0]) / 2**20
        work = f"`pyarray estimate` against the peak of `generate`, {tokens:,} tokens"
        yield Row(work, ours / theirs, 1.15, f"{ours:.1f} MiB against {theirs:.1f} MiB")
