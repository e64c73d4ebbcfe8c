"""The time that watching adds to a token, over the time to build the token's graph.

A GPU computes a token far faster than a CPU, so the host's share is what a Mac's user would wait
for. The model is narrow, which leaves little arithmetic to hide that share.
"""

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from .measure import MODEL, Row, duration

NARROW = """
from mlx_lm.models import llama
mx.random.seed(0)
model = llama.Model(llama.ModelArgs(
    "llama", hidden_size=64, num_hidden_layers=16, intermediate_size=128, num_attention_heads=4,
    num_key_value_heads=2, rms_norm_eps=1e-5, vocab_size=256,
))
model.save_weights(file := f"{sys.argv[0]}.{os.getpid()}.safetensors")
mx.eval(model.load_weights(file).parameters())
clock = time.perf_counter
"""
REAL = f"""
from mlx_lm import load
model, clock = load({MODEL!r})[0], time.thread_time
"""
# For each line of input it decodes a token, and prints the seconds for all of it and for its graph.
# A real model's arithmetic is so slow here that its noise would hide the rest, so for one of those
# the clock counts only this thread's time.
DECODE = """
import contextlib, os, sys, time, mlx.core as mx
from mlx_lm.generate import generate_step, generation_stream
{model}
class Timed:
    layers, seconds = model.layers, 0

    def __call__(self, *args, **options):
        start = time.perf_counter()
        logits = model(*args, **options)
        Timed.seconds = time.perf_counter() - start
        return logits

around = contextlib.nullcontext()
if "fit" in sys.argv:
    import pyarray
    around = pyarray.budget("4 GiB", fit=True, soft="soft" in sys.argv)
if "offload" in sys.argv:
    import pyarray
    model.save_weights(file := f"{{sys.argv[0]}}.offloaded.safetensors")
    around = pyarray.budget("4 GiB", offload=True)
with around:
    if "offload" in sys.argv:
        model.load_weights(file)
    steps = generate_step(mx.arange(8), Timed(), max_tokens=-1)
    for _ in sys.stdin:
        start = clock()
        next(steps)
        mx.synchronize(generation_stream)
        print(clock() - start, Timed.seconds, flush=True)
"""
SKIPPED = 50
RUN = ["-m", "pyarray", "run"]
WAYS = [
    ("`fit`, with room", [], ["fit"], 0.4),
    ("a soft `fit`, with room", [], ["fit", "soft"], 0.4),
    ("`offload`, with room", [], ["offload"], 0.7),
    ("`pyarray run`", RUN, [], 0.5),
    ("both", [*RUN, "--fit", "--budget", "4 GiB"], [], 0.7),
]


def token(process: subprocess.Popen) -> list[float]:
    process.stdin.write(b"\n")
    process.stdin.flush()
    return list(map(float, process.stdout.readline().split()))


def row(work: str, target: float | None, watched: list, plain: list, tokens: int) -> Row:
    """Two processes take turns at each token, so that both meet the same noise.

    The ratio is of medians. The mean also has the samples that a recording takes at a few tokens.
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with ExitStack() as stack:
        processes = [
            stack.enter_context(subprocess.Popen([sys.executable, *arguments], **pipes))
            for arguments in (watched, plain)
        ]
        pairs = [list(map(token, processes)) for _ in range(SKIPPED + tokens)][SKIPPED:]
    added = [ours[0] - theirs[0] for ours, theirs in pairs]
    median, built = statistics.median(added), statistics.median(pair[1][1] for pair in pairs)
    mean = statistics.mean(added) / built
    detail = f"{duration(median)} against {duration(built)}; {mean:.2f}x by the mean"
    return Row(work, median / built, target, detail)


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        for name, model, tokens in (("a narrow Llama", NARROW, 600), (MODEL, REAL, 100)):
            (script := Path(folder, "decode.py")).write_text(DECODE.format(model=model))
            for way, launcher, arguments, target in WAYS:
                work = f"Time added to a token of {name} under {way}, over building its graph"
                watched = [*launcher, script, *arguments]
                yield row(work, target if model is NARROW else None, watched, [script], tokens)
