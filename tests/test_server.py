"""The recipe in examples/scoped_server.py, on mlx-lm's server with four clients at once."""

from conftest import ROOT
from language_model import serving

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
