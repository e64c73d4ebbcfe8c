"""What offloading reads, and the time that it takes. The files are in the system's page cache."""

import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm import load
from mlx_lm.generate import generate_step
from mlx_lm.models import qwen3_moe
from mlx_lm.utils import load_model
from safetensors import safe_open

import pyarray as pa
from pyarray._model import loader

from .measure import MODEL, Row, compare, duration, timed

MIB = 1 << 20
EXPERTS = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 6,
    "vocab_size": 512,
    **dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size"], 256),
    **{"num_experts": 128, "num_experts_per_tok": 4, "decoder_sparse_step": 1},
    **{"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64},
    **{"mlp_only_layers": [], "norm_topk_prob": True, "tie_word_embeddings": False},
    **{"rms_norm_eps": 1e-5, "rope_theta": 1e4, "max_position_embeddings": 4096},
    "quantization": {"group_size": 64, "bits": 4},
}
# One disk that serves a read at a time, at the bytes a second in DISK_RATE.
SLOW_DISK = """
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>
ssize_t pread(int file, void *to, size_t bytes, off_t offset) {
    static pthread_mutex_t disk = PTHREAD_MUTEX_INITIALIZER;
    const char *rate = getenv("DISK_RATE");
    pthread_mutex_lock(&disk);
    if (rate) usleep(1e6 * bytes / atof(rate));
    pthread_mutex_unlock(&disk);
    return syscall(SYS_pread64, file, to, bytes, offset);
}
"""


def bytes_read() -> int:
    return loader.load().offloaded()["read_bytes"]


def dense_token() -> Row:
    weights = sum(each.nbytes for _, each in tree_flatten(load(MODEL, lazy=True)[0].parameters()))
    with pa.budget(budget := weights // 2, offload=True):
        steps = generate_step(mx.arange(8), load(MODEL)[0], max_tokens=-1)
        counts = [next(steps) and bytes_read() for _ in range(9)]
    read, least = (counts[-1] - counts[-5]) / 4, weights - budget
    work = f"Bytes read for a token of {MODEL} in half its weights, over the other half"
    return Row(work, read / least, 1.15, f"{read / MIB:.1f} MiB against {least / MIB:.1f} MiB")


def blocks(count: int) -> nn.Module:
    def block() -> nn.Module:
        return nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512), nn.RMSNorm(512))

    return nn.Sequential(*(block() for _ in range(count)))


def pipeline(folder: Path) -> Row:
    files = {count: str(folder / f"{count}.safetensors") for count in (6, 8, 4)}
    for count, file in files.items():
        blocks(count).save_weights(file)

    def run(budget: int | None) -> None:
        with pa.budget(budget, offload=True) if budget else nullcontext():
            stages = [blocks(count).load_weights(file) for count, file in files.items()]
            mx.eval(stages)
            encoder, denoiser, decoder = stages
            x = mx.random.normal((32, 512))
            mx.eval(text := encoder(x))
            for _ in range(20):
                mx.eval(x := x - 0.1 * denoiser(x + text))
            mx.eval(decoder(x))

    with pa.record() as recording:
        run(None)
    budget = recording.report.peak.offload_bytes
    work = f"A pipeline of 48, 64 and 32 MiB, in the advised {budget / MIB:.0f} MiB, against plain"
    return compare(work, timed(lambda: run(budget)), timed(lambda: run(None)), 1.1, rounds=9)


def experts_by_hand(file: object, path: str) -> object:
    """A layer that reads each expert when it is picked, and keeps the 16 latest."""

    @functools.lru_cache(16)
    def matrices(expert: int) -> list[list[mx.array]]:
        names = [f"{path}.{name}_proj" for name in ("gate", "up", "down")]
        parts = "weight", "scales", "biases"
        return [[mx.array(file.get_slice(f"{n}.{part}")[expert]) for part in parts] for n in names]

    def expert(x: mx.array, number: int) -> mx.array:
        gate, up, down = (functools.partial(times, parts) for parts in matrices(number))
        return down(nn.silu(gate(x)) * up(x))

    def times(parts: list[mx.array], x: mx.array) -> mx.array:
        return mx.quantized_matmul(x, *parts)

    return lambda x, picks: mx.stack([expert(x, n) for n in picks.flatten().tolist()], -2)


def expert_token(folder: Path, dtype: str) -> Iterator[Row]:
    model = qwen3_moe.Model(qwen3_moe.ModelArgs.from_dict(EXPERTS))
    model.set_dtype(getattr(mx, dtype))
    nn.quantize(model)
    model.save_weights(str(folder / "model.safetensors"))
    (folder / "config.json").write_text(json.dumps(EXPERTS))
    by_hand, file = load_model(folder, lazy=True)[0], safe_open(folder / "model.safetensors", "np")
    for i, layer in enumerate(by_hand.layers):
        del layer.mlp["switch_mlp"]
        layer.mlp.switch_mlp = experts_by_hand(file, f"model.layers.{i}.mlp.switch_mlp")
    del model

    def decode(model: nn.Module) -> float:
        mx.random.seed(0)
        steps = generate_step(mx.array([1]), model, max_tokens=-1, sampler=mx.random.categorical)
        next(steps)
        return timed(lambda: [next(steps) for _ in range(16)], 16)()

    def offloaded() -> float:
        mx.reset_peak_memory()  # Below an earlier peak, a budget has to model each of its own.
        with pa.budget(mx.get_active_memory() + 16 * MIB, offload=True):
            return decode(load_model(folder)[0])

    work = f"A token of 4 experts in 128, in {dtype}, against reading those by hand"
    yield compare(work, offloaded, lambda: decode(by_hand), 0.9, rounds=9)
    whole = load_model(folder)[0]
    work = "The same, against the whole model in memory"
    yield compare(work, offloaded, lambda: decode(whole), None, rounds=9)


def step_times(file: str) -> None:
    """Print the seconds of a step from memory, from a slow disk, and of its reading alone."""
    x = mx.random.normal((512, 512))

    def seconds(model: nn.Module) -> float:
        return timed(lambda: mx.eval(model(x)))()

    mx.eval(in_memory := blocks(16).load_weights(file))
    with pa.budget(mx.get_active_memory() + os.path.getsize(file) // 2, offload=True):
        model = blocks(16).load_weights(file)
        alone = min(map(seconds, [model] * 3))
        before = bytes_read()
        mx.eval(model(x))
        read = bytes_read() - before
        os.environ["DISK_RATE"] = str(read / (0.7 * alone))
        pairs = [(seconds(in_memory), seconds(model)) for _ in range(9)]
    computing = statistics.median(plain for plain, _ in pairs)
    both = computing + statistics.median(slow - plain for plain, slow in pairs)
    start = time.perf_counter()
    mx.eval(mx.load(file))
    print(computing, both, (time.perf_counter() - start) * read / os.path.getsize(file))


def slow_disk(folder: Path) -> Row:
    blocks(16).save_weights(file := str(folder / "long.safetensors"))
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "disk.so"]
    subprocess.run(compiler, input=SLOW_DISK, text=True, check=True)
    preloaded = f"{folder / 'disk.so'} {os.environ.get('LD_PRELOAD', '')}"
    command = [sys.executable, "-c", f"import bench.offload as b; b.step_times({file!r})"]
    printed = subprocess.check_output(command, env=os.environ | {"LD_PRELOAD": preloaded})
    computing, both, reading = map(float, printed.split())
    work = "Time that a slow disk adds to a long step in half its weights, over its reading"
    times = f"{duration(both)} for {duration(computing)} of work and {duration(reading)} of reading"
    return Row(work, (both - computing) / reading, 0.2, times)


def rows() -> Iterator[Row]:
    yield dense_token()
    with tempfile.TemporaryDirectory() as folder:
        yield pipeline(Path(folder))
        if sys.platform == "linux":
            yield slow_disk(Path(folder))
    for dtype in ("float16", "float32"):  # The CPU's quantized kernels are far slower in the first.
        with tempfile.TemporaryDirectory() as folder:
            yield from expert_token(Path(folder), dtype)
