"""The server of examples/scoped_server.py under eight clients, for ten minutes.

    python -m bench.server [seconds]

One request in fifty cannot fit the budget. It fails if any other request does, or if memory grows.
"""

import json
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path

from tests.support.language_model import VOCABULARY, serving, write

CLIENTS, BUDGET = 8, 12 << 20
SERVER = Path(__file__).parent.parent / "examples" / "scoped_server.py"


def client(seed: int, ask: Callable[..., object], end: float) -> Counter[tuple[bool, bool]]:
    """Its requests, by whether they were too large and whether they failed."""
    choices, outcomes = random.Random(seed), Counter[tuple[bool, bool]]()
    while time.monotonic() < end:
        too_large = choices.random() < 0.02
        length = 2000 if too_large else choices.randint(5, 200)
        try:
            ask([" ".join(choices.choices(VOCABULARY[2:], k=length))])
            outcomes[too_large, False] += 1
        except (OSError, HTTPException):
            outcomes[too_large, True] += 1
    return outcomes


def main(seconds: float = 600) -> None:
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(CLIENTS + 1) as pool:
        write(folder := Path(name))
        command = ["-m", "pyarray", "run", "--json", "-o", folder / "run.jsonl", SERVER]
        options = ["--budget", BUDGET, "--prompt-cache-size", 100_000]
        with serving(folder, command, *options) as (server, ask):
            stderr, end = pool.submit(server.stderr.read), time.monotonic() + seconds
            outcomes = sum(pool.map(lambda i: client(i, ask, end), range(CLIENTS)), Counter())
            server.terminate()
            report = json.loads(stderr.result().splitlines()[-1])
        lines = map(json.loads, (folder / "run.jsonl").read_text().splitlines())
        samples = [line["sample"] for line in lines if "sample" in line]

    def most(figure: str, quarter: int) -> float:
        length = samples[-1]["seconds"]
        within = [s for s in samples if quarter - 1 < 4 * s["seconds"] / length <= quarter]
        return max(sample["totals"][figure] for sample in within) / 2**20

    print(f"Within the budget: {outcomes[False, False]} served, {outcomes[False, True]} failed")
    print(f"Over it: {outcomes[True, False]} served, {outcomes[True, True]} failed")
    print(f"Peak {report['peak']['bytes'] / 2**20:.1f} MiB, of a budget of {BUDGET >> 20} MiB")
    print(f"Findings: {[finding['kind'] for finding in report['findings']]}")
    grew = False
    for figure in ("active_bytes", "process_bytes"):
        print(f"{figure}: {most(figure, 2):.1f} MiB, then {most(figure, 4):.1f} MiB")
        grew |= most(figure, 4) > 1.1 * most(figure, 2)
    sys.exit(bool(grew or outcomes[False, True] or outcomes[True, False] or report["findings"]))


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
