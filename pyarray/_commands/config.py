"""`pyarray config`: each setting, its source and the device."""

import argparse

import mlx.core as mx

from pyarray._base.text import format_bytes
from pyarray._config import device
from pyarray._config.config import Config, load


def main(options: argparse.Namespace) -> int:
    print(_describe(*load(options.file)))
    return 0


def _describe(config: Config, sources: dict[str, str]) -> str:
    chosen = device.chosen(config.execution_mode)
    detected = {"device_memory": device.memory(chosen), "cpu_threads": device.cores()}
    lines = []
    for key, given in vars(config).items():
        value = detected[key] if given is None else given
        text = format_bytes(value) if key.endswith(("_bytes", "_memory")) else str(value).lower()
        lines.append(
            f"{key:<19}{text:<13}{'detected' if given is None else sources.get(key, 'default')}"
        )
    name = device.named(chosen)
    if config.execution_mode == "gpu_only" and chosen.type != mx.gpu:
        name = "none: gpu_only is set, and MLX sees no GPU"
    return "\n".join(
        [*lines, "", f"{'budget':<19}{format_bytes(config.budget_bytes)}", f"{'device':<19}{name}"]
    )
