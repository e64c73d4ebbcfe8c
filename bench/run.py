"""What `pyarray run` and memray add to a program. Each times its own work, without start-up."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from .measure import MODEL, Row, compare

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
import time, mlx.core as mx
from mlx_lm import load
from mlx_lm.generate import generate_step
model, tokenizer = load("{MODEL}")
steps = generate_step(mx.array(tokenizer.encode("The history of Rome")), model, max_tokens=201)
next(steps)
start = time.perf_counter()
tokens = [token for token, _ in steps]
print(time.perf_counter() - start)
"""


def program(script: Path, *launcher: str) -> Callable[[], float]:
    command = [sys.executable, *launcher, str(script)]
    return lambda: float(subprocess.run(command, capture_output=True, check=True).stdout)


def rows() -> Iterator[Row]:
    programs = [
        ("2 million tiny lazy operations", TINY_OPERATIONS, 1.2, 7),
        ("decode", DECODE, 1.05, 3),
    ]
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "program.py")
        for work, source, target, rounds in programs:
            script.write_text(source)
            ours = program(script, "-m", "pyarray", "run")
            yield compare(f"`pyarray run` on {work}", ours, program(script), target, rounds)
            peer = program(script, "-m", "memray", "run", "-q", "-f", "-o", f"{folder}/memray.bin")
            yield compare(f"`memray run` on {work}", peer, program(script), None, 3)
