"""A language model small enough for mlx-lm's own commands to run in seconds, with no download."""

import json
import random
import signal
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import mlx.core as mx
from mlx.utils import tree_flatten

VOCABULARY = ["<unk>", "</s>", *(f"w{i}" for i in range(1022))]
CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "rms_norm_eps": 1e-5,
    "vocab_size": len(VOCABULARY),
    "tie_word_embeddings": False,
}


def write(folder, **sizes):
    """Write `folder/model`, and training texts in `folder/data`. `sizes` change its config."""
    import tokenizers
    from mlx_lm.models import llama

    (model := folder / "model").mkdir()
    (data := folder / "data").mkdir()
    indices = {word: index for index, word in enumerate(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(indices, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(model / "tokenizer.json"))
    special = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (model / "tokenizer_config.json").write_text(json.dumps(special))
    (model / "config.json").write_text(json.dumps(config := CONFIG | sizes))
    mx.random.seed(0)
    weights = tree_flatten(llama.Model(llama.ModelArgs.from_dict(config)).parameters())
    mx.save_safetensors(model / "model.safetensors", dict(weights), {"format": "mlx"})
    choices = random.Random(0)
    for name, rows in (("train", 100), ("valid", 4)):
        texts = [choices.choices(VOCABULARY[2:], k=choices.randint(8, 90)) for _ in range(rows)]
        lines = [json.dumps({"text": " ".join(words)}) for words in texts]
        (data / f"{name}.jsonl").write_text("\n".join(lines))


@contextmanager
def serving(folder, command, *options):
    """Run a server on a loopback port. Yields the process, and a function that asks it things."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    arguments = [*command, "--model", folder / "model", "--host", "127.0.0.1", "--port", port]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell that runs the tests in the background has them ignore SIGINT.
    pipes["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    local = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(prompt, **settings):
        body = json.dumps({"prompt": prompt, "max_tokens": 16} | settings).encode()
        with local.open(f"http://127.0.0.1:{port}/v1/completions", body, timeout=300) as reply:
            return json.load(reply)["choices"][0]["text"]

    def ask(prompts, clients=1, **settings):
        with ThreadPoolExecutor(clients) as pool:
            return list(pool.map(lambda prompt: complete(prompt, **settings), prompts))

    with subprocess.Popen([sys.executable, *map(str, [*arguments, *options])], **pipes) as server:
        try:
            assert any("Starting httpd" in line for line in iter(server.stderr.readline, ""))
            yield server, ask
        finally:
            server.kill()
