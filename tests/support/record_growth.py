"""Writes the recordings in `samples/growth/`: in `tests/`, run
`python -m support.record_growth [NAME ...]`.

Each name has a recording of a program that grows, and one of the same program cured. The stored
ones protect the verdicts, so write one again only when its program has changed.
"""

import gc
import subprocess
import sys
from pathlib import Path

import mlx.core as mx

import pyarray as pa
from support import leak_cases

FOLDER = Path(__file__).parents[1] / "samples" / "growth"
FIRST_OF_EACH_KIND = {kind: name for name, (_, kind, _) in reversed(leak_cases.CASES.items())}
NAMES = [
    *FIRST_OF_EACH_KIND.values(),
    "attention_over_a_longer_context",
    "voices_that_are_swapped",
    "layers_built_in_each_step",
]


def write(name, version):
    path = FOLDER / f"{name}.{version}.jsonl"
    with leak_cases.cleanup:
        gc.collect()
        with pa.record(path):
            step = leak_cases.CASES[name][0](fixed=version == "cured")
            for _ in range(leak_cases.RECORDED_STEPS):
                step()
    lines = path.read_text().splitlines(keepends=True)
    earlier_peaks = [line for line in lines if line.startswith('{"peak"')][:-1]
    path.write_text("".join(line for line in lines if line not in earlier_peaks))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        mx.clear_cache()
        write(*sys.argv[2:])
    else:
        FOLDER.mkdir(exist_ok=True)
        for name in sys.argv[1:] or NAMES:
            for version in ("broken", "cured"):
                subprocess.run(
                    [sys.executable, "-m", __spec__.name, "--one", name, version], check=True
                )
