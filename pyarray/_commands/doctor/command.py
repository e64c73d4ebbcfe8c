"""`pyarray doctor`: the versions, the device, and whether what pyarray assumes holds here."""

import argparse
import platform
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np

from pyarray._base.text import format_bytes, printable
from pyarray._commands.versions import versions
from pyarray._config import device

from . import checks, ratios

# Enough to compile the model of evaluation on a slow and busy machine.
_PATIENCE_SECONDS = 120
_MOST_LINES = 12


def main(options: argparse.Namespace) -> int:
    print(f"{versions()}, NumPy {np.__version__}", platform.platform(), _device(), "", sep="\n")
    promises, failed = checks.for_this_machine(), []
    with ThreadPoolExecutor(len(promises)) as pool:
        outcomes = pool.map(lambda promise: _run(checks.__name__, promise), promises)
        for promise, (_, problem) in zip(promises, outcomes, strict=True):
            failed += [promise] * bool(problem)
            print(f"{'FAILED' if problem else 'ok':<8}{promise}", *_set_in(problem), sep="\n")
            sys.stdout.flush()
    is_off = checks.ESTIMATES not in failed and _compare_estimates()
    paste = "Paste all this into a bug report."
    if failed:
        print(f"\n{len(failed)} of {len(promises)} checks failed. {paste}")
    else:
        but = f" But some estimates are off here. {paste}" if is_off else ""
        print(f"\nAll {len(promises)} checks passed.{but}")
    return int(bool(failed))


def _compare_estimates() -> bool:
    """Print each estimate over its measured peak, and return whether any is off.

    That fails no check, since a wrong estimate makes nothing unsafe.
    """
    lines, problem = _run(ratios.__name__)
    print("\nEstimate over measured peak:", *lines, *_set_in(problem), sep="\n")
    return bool(problem) or any(line.startswith(ratios.OFF) for line in lines)


def _set_in(problem: list[str]) -> list[str]:
    return [" " * 10 + printable(line) for line in problem]


def _device() -> str:
    chosen = mx.default_device()
    architecture = mx.device_info(chosen).get("architecture", "unknown")  # It chooses the rules.
    return f"Device: {device.named(chosen)} ({architecture}), {format_bytes(device.memory(chosen))}"


def _run(*module_and_arguments: str) -> tuple[list[str], list[str]]:
    """Run a module in a new process, and return its output and the lines that say what failed.

    A wrong assumption about MLX can crash or hang the process that checks it.
    """
    command = [sys.executable, "-P", "-X", "faulthandler", "-m", *module_and_arguments]
    try:
        ended = subprocess.run(
            command, capture_output=True, errors="replace", timeout=_PATIENCE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return [], [f"It did not end in {_PATIENCE_SECONDS} s."]
    output, lines = ended.stdout.splitlines(), ended.stderr.strip().splitlines()
    if ended.returncode < 0:
        return output, [f"It crashed: {signal.strsignal(-ended.returncode)}.", *lines[:_MOST_LINES]]
    return output, lines[-_MOST_LINES:] or ["It gave no reason."] if ended.returncode else []
