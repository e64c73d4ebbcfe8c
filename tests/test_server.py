"""The recipe in examples/scoped_server.py, on mlx-lm's server with four clients at once."""

import json
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException

import pytest
from conftest import MIB, ROOT
from language_model import VOCABULARY, serving

# Keeps every token's logits, and reports memory as each request starts. The first prompts get no
# scope, for comparison.
LEAKY_SERVER = """
import runpy, sys
import mlx.core as mx
from mlx_lm import server

Scoped, history = runpy.run_path(sys.argv.pop(1))["ScopedGenerator"], []
Stock = server.ResponseGenerator

class Leaky(Scoped):
    served = 0

    def _serve_single(self, *request):
        mx.synchronize()
        print(mx.get_active_memory(), flush=True)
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
        active = [int(server.stdout.readline()) for _ in unscoped + scoped]
    assert scoped == unscoped and len(set(scoped)) > 1
    leaked = active[11] - active[2]
    assert leaked > 9 * 64 << 10
    assert active[23] - active[14] < leaked / 20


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
