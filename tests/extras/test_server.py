"""The recipe in examples/scoped_server.py, on mlx-lm's server with four clients at once."""

import json
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException

import pytest
from support.language_model import VOCABULARY, serving
from support.memory import MIB
from support.processes import ROOT, run_code

# Counts the waits that pyarray asks for. On the CPU, clearing the cache is one too.
WAITS = """
import functools, sys, mlx.core as mx, pyarray as pa

with pa.scope():  # So that the probe has met MLX's own functions.
    mx.array(0)
waits = []

def counting(wait, *args):
    if sys._getframe(1).f_globals["__name__"].startswith("pyarray"):
        waits.append(args)
    wait(*args)

for name in ("synchronize", "clear_cache", "eval"):
    setattr(mx, name, functools.partial(counting, getattr(mx, name)))
"""

# Keeps every token's logits, and reports memory as each request starts. The first prompts get no
# scope, for comparison.
LEAKY_SERVER = f"""{WAITS}
import runpy
from mlx_lm import server

Scoped, history = runpy.run_path(sys.argv.pop(1))["ScopedGenerator"], []
Stock = server.ResponseGenerator

class Leaky(Scoped):
    served = 0

    def _serve_single(self, *request):
        mx.synchronize()
        print(mx.get_active_memory(), len(waits), flush=True)
        self.served += 1
        (Stock if self.served <= 12 else Scoped)._serve_single(self, *request)

server._make_logits_processors = lambda _: [lambda _, logits: history.append(logits) or logits]
server.ResponseGenerator = Leaky
server.main()
"""


def test_a_scope_for_each_request_keeps_memory_flat_and_the_texts_the_same(language_model):
    prompts = [f"w{i} w100 w200" for i in range(12)]
    command = ["-c", LEAKY_SERVER, ROOT / "examples" / "scoped_server.py"]
    with serving(language_model, command, "--prompt-cache-size", 1) as (server, ask):
        unscoped, scoped = ask(prompts, clients=4), ask(prompts, clients=4)
        lines = [map(int, server.stdout.readline().split()) for _ in unscoped + scoped]
    active, waits = zip(*lines, strict=True)
    assert scoped == unscoped and len(set(scoped)) > 1
    leaked = active[11] - active[2]
    assert leaked > 9 * 64 << 10
    assert active[23] - active[14] < leaked / 20
    assert not any(waits)


LEAKY_GENERATE = f"""{WAITS}
import contextlib, json
from mlx_lm import load, stream_generate
from mlx_lm.generate import generation_stream

(model, tokenizer), history = load("model"), []

def generate(around):
    text, active = "", []
    keep = [lambda _, logits: history.append(logits) or logits]
    steps = stream_generate(model, tokenizer, "w1 w2", max_tokens=200, logits_processors=keep)
    with pa.pinned(model, steps):
        for token in range(200):
            with around() as scope:
                text += next(steps).text
            if token in (20, 180):
                mx.synchronize(generation_stream)
                active.append(mx.get_active_memory())
            elif scope and 0 < token < 199:
                assert scope.result.in_flight  # The next token is still on its way.
    return text, active[1] - active[0]

runs = [generate(contextlib.nullcontext), generate(lambda: pa.scope(include_untracked=True))]
counted = len(waits)
pa.snapshot()
print(json.dumps([*runs, counted, len(waits)]))
"""


def test_a_scope_for_each_token_gives_the_same_text_and_waits_for_no_stream(language_model):
    printed = run_code(LEAKY_GENERATE, cwd=language_model).stdout
    (text, leaked), (scoped_text, scoped_growth), waits, with_a_snapshot = json.loads(printed)
    assert scoped_text == text and len(set(text.split())) > 10
    assert leaked >= 160 * 4096 and scoped_growth < leaked / 20
    assert waits == 0 < with_a_snapshot


def test_a_budget_evicts_and_fails_only_the_request_that_cannot_fit(language_model):
    prompts = [" ".join(VOCABULARY[i : i + 40]) for i in range(2, 42)]
    command = ["-m", "pyarray", "run", "--json", ROOT / "examples" / "scoped_server.py"]
    options = ["--budget", "5 MiB", "--prompt-cache-size", 1000]
    with (
        ThreadPoolExecutor(1) as reader,
        serving(language_model, command, *options) as (server, ask),
    ):
        stderr = reader.submit(server.stderr.read)
        texts = ask(prompts, clients=4, max_tokens=4)
        for _ in range(5):
            with pytest.raises((OSError, HTTPException)):
                ask([" ".join(VOCABULARY[2:])])
        assert ask(prompts[:4], max_tokens=4) == texts[:4]
        server.terminate()
        report = json.loads(stderr.result(120).splitlines()[-1])
    assert "It was not started" in stderr.result()
    assert report["findings"] == [] and 4 * MIB < report["peak"]["bytes"] <= 5.25 * MIB
