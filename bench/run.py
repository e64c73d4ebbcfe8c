"""What `pyarray run` and memray add to a program. Each times its own work, without start-up."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from .measure import MODEL, Row, compare, duration

TINY_OPERATIONS = """
import time, mlx.core as mx
x = mx.ones(4)
start = time.perf_counter()
for _ in range(1_000_000):
    y = x + x
    z = y * x
print(time.perf_counter() - start)
"""

DECODE = f"""
import sys, time, mlx.core as mx
from mlx_lm import load
from mlx_lm.generate import generate_step, generation_stream
model, tokenizer = load("{MODEL}")
steps = generate_step(mx.array(tokenizer.encode("The history of Rome")), model)
for _ in sys.stdin:
    start = time.perf_counter()
    next(steps)
    mx.synchronize(generation_stream)
    print(time.perf_counter() - start, flush=True)
"""
TOKENS = 200


def program(script: Path, *launcher: str) -> Callable[[], float]:
    command = [sys.executable, *launcher, str(script)]
    return lambda: float(subprocess.run(command, capture_output=True, check=True).stdout)


def decoding(work: str, script: Path, launcher: list[str], target: float | None) -> Row:
    """Two processes take turns at each token, so that both meet the same noise."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}

    def token(process: subprocess.Popen) -> float:
        process.stdin.write(b"\n")
        process.stdin.flush()
        return float(process.stdout.readline())

    with (
        subprocess.Popen([sys.executable, *launcher, script], **pipes) as watched,
        subprocess.Popen([sys.executable, script], **pipes) as plain,
    ):
        pairs = [(token(watched), token(plain)) for _ in range(TOKENS + 1)][1:]
    ours, theirs = map(sum, zip(*pairs, strict=True))
    return Row(work, ours / theirs, target, f"{duration(ours)} against {duration(theirs)}")


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        (tiny := Path(folder, "tiny.py")).write_text(TINY_OPERATIONS)
        (decode := Path(folder, "decode.py")).write_text(DECODE)
        for tool, options, tiny_target, decode_target in (
            ("pyarray", [], 1.3, 1.05),
            ("memray", ["-q", "-f", "-o", f"{folder}/memray.bin"], None, None),
        ):
            launcher, name = ["-m", tool, "run", *options], f"`{tool} run`"
            work = f"{name} on 2 million tiny lazy operations"
            yield compare(work, program(tiny, *launcher), program(tiny), tiny_target, 7)
            yield decoding(f"{name} on {TOKENS} tokens of decode", decode, launcher, decode_target)
