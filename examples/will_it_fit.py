"""Will a model fit, with a prompt this long? Only its config.json is needed, and nothing is run.

    python examples/will_it_fit.py config.json --prompt-tokens 32000 --bits 4 --memory "64 GiB"

It follows mlx-lm, which reads a prompt in steps of 2048 tokens. Needs the `examples` extra.
"""

import argparse
import bisect
import json
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import _get_classes

import pyarray as pa

STEP = 2048
# mlx-lm's cache grows by this many tokens at a time.
GRAIN = 256


class Need(NamedTuple):
    total: int
    weights: int
    cache: int
    estimate: Any


def build(config: dict[str, Any], bits: int | None) -> nn.Module:
    """The weights stay lazy, so they take no memory."""
    model_class, args_class = _get_classes(config)
    model = model_class(args_class.from_dict(config))
    model.set_dtype(getattr(mx, config.get("dtype") or config.get("torch_dtype") or "bfloat16"))
    quantization = config.get("quantization") or {}
    if bits := bits or quantization.get("bits"):
        group = quantization.get("group_size", 64)

        def divides(path: str, layer: nn.Module) -> bool:
            return hasattr(layer, "to_quantized") and layer.weight.shape[-1] % group == 0

        nn.quantize(model, group, bits, class_predicate=divides)
    model.eval()
    return model


def nbytes(tree: Any) -> int:
    return sum(leaf.nbytes for _, leaf in tree_flatten(tree) if isinstance(leaf, mx.array))


def weightless(leaf: Any) -> Any:
    is_array = isinstance(leaf, mx.array)
    return mx.broadcast_to(mx.array(0, leaf.dtype), leaf.shape) if is_array else leaf


def one_step(model: nn.Module, start: int, end: int) -> Need:
    cache = make_prompt_cache(model)
    if start:
        model(mx.zeros((1, start), mx.int32), cache=cache)
        # Each layer's new cache replaces its old one, so only the new ones need to count.
        for layer in cache:
            layer.state = tree_map(weightless, layer.state)
    model(mx.arange(end - start)[None], cache=cache)
    states = [layer.state for layer in cache]
    estimate = pa.estimate(states, resident=model.parameters())
    return Need(estimate.bytes, estimate.resident_bytes, nbytes(states), estimate)


def need(model: nn.Module, tokens: int) -> Need:
    """The most is needed in the last step, or in the last whole one."""
    starts = range(0, tokens, STEP)[-2 if tokens % STEP else -1 :]
    steps = [one_step(model, start, min(start + STEP, tokens)) for start in starts]
    return max(steps, key=lambda step: step.total)._replace(cache=steps[-1].cache)


def longest(model: nn.Module, memory: int, most: int) -> int:
    """First by whole steps, which are half the work."""

    def fitting(lengths: range) -> int:
        return bisect.bisect(lengths, memory, key=lambda tokens: need(model, tokens).total)

    whole = STEP * fitting(range(STEP, most + 1, STEP))
    return whole + GRAIN * fitting(range(whole + GRAIN, min(whole + STEP, most + 1), GRAIN))


def show(label: str, size: int) -> None:
    unit, scale = ("GiB", 2**30) if size >= 2**30 else ("MiB", 2**20)
    print(f"{label:<12}{size / scale:8.1f} {unit}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("config", type=Path, help="config.json, or the folder that has it")
    parser.add_argument("--prompt-tokens", type=int, required=True, metavar="N")
    parser.add_argument("--bits", type=int, choices=[2, 3, 4, 5, 6, 8], help="quantize to this")
    parser.add_argument("--memory", metavar="SIZE", help="default: this machine's budget")
    options = parser.parse_args()
    if not 0 < options.prompt_tokens < 2**30:
        parser.error("--prompt-tokens must be from 1 to a billion.")
    path = options.config / "config.json" if options.config.is_dir() else options.config
    try:
        given = options.memory and pa.Config(device_memory=options.memory, memory_fill_ratio=1.0)
        memory = (given or pa.Config.load()).budget_bytes
        config = json.loads(path.read_bytes())
        model = build(config, options.bits)
        mx.set_memory_limit(memory)  # It decides how far MLX runs ahead of its work.
        found = need(model, options.prompt_tokens)
    except (pa.PyArrayError, OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot size the model of {path}: {error!r}")

    show("Weights", found.weights)
    show("KV cache", found.cache)
    show("Temporaries", max(0, found.total - found.weights - found.cache))
    show("Peak", found.total)
    show("Memory", memory)
    verdict = "fit" if found.total <= memory else "do not fit"
    print(f"{options.prompt_tokens:,} tokens {verdict}.")
    most = config.get("text_config", config).get("max_position_embeddings", 1 << 17)
    fits = longest(model, memory, most) if found.weights < memory else 0
    limit = ", the model's own limit" if fits == most else ""
    print(f"The longest prompt that fits: {fits:,} tokens{limit}.")
    if found.estimate.rules == "cpu":
        print("These are the CPU's figures. Metal needs less, since it fuses attention.")
    else:
        print("Metal's rules are read from MLX's source, and not measured.")
    if found.estimate.unknown:
        print(f"Guessed, for lack of a rule: {', '.join(found.estimate.unknown)}.")


if __name__ == "__main__":
    main()
