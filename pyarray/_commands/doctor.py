"""`pyarray doctor`: the versions, the device, and whether what pyarray assumes holds here."""

import argparse
import platform
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np

from pyarray._base.text import format_bytes, printable
from pyarray._base.versions import versions
from pyarray._config import device

from . import checks

# Enough to compile the model of evaluation on a slow and busy machine.
_PATIENCE_SECONDS = 120
_MOST_LINES = 12


def main(options: argparse.Namespace) -> int:
    print(f"{versions()}, NumPy {np.__version__}", platform.platform(), _device(), "", sep="\n")
    promises, failed = checks.for_this_machine(), 0
    with ThreadPoolExecutor(len(promises)) as pool:
        for promise, problem in zip(promises, pool.map(_problem, promises), strict=True):
            print(f"{'FAILED' if problem else 'ok':<8}{promise}", flush=True)
            if problem:
                failed += 1
                print(textwrap.indent("\n".join(map(printable, problem)), " " * 10))
    if failed:
        print(f"\n{failed} of {len(promises)} checks failed. Paste all this into a bug report.")
    else:
        print(f"\nAll {len(promises)} checks passed.")
    return int(bool(failed))


def _device() -> str:
    chosen = mx.default_device()
    return f"Device: {device.named(chosen)}, {format_bytes(device.memory(chosen))}"


def _problem(promise: str) -> list[str]:
    """Each check has a process of its own, since a wrong assumption can crash or hang it."""
    command = [sys.executable, "-P", "-X", "faulthandler", "-m", checks.__name__, promise]
    try:
        ended = subprocess.run(
            command, capture_output=True, errors="replace", timeout=_PATIENCE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return [f"It did not end in {_PATIENCE_SECONDS} s."]
    lines = ended.stderr.strip().splitlines()
    if ended.returncode < 0:
        return [f"It crashed: {signal.strsignal(-ended.returncode)}.", *lines[:_MOST_LINES]]
    return lines[-_MOST_LINES:] or ["It gave no reason."] if ended.returncode else []
