"""A small chat server on mlx-lm, with two leaks. docs/tutorial.md finds and fixes them."""

import argparse
from http.server import BaseHTTPRequestHandler, HTTPServer

import mlx.core as mx
from mlx_lm import load, stream_generate
from mlx_lm.models.cache import make_prompt_cache

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--port", type=int, default=8080)
options = parser.parse_args()

model, tokenizer = load(options.model)
conversations = {}  # Each user's KV cache, so that the next message goes on from the last.
confidence = []  # The log-probability of each token, for a dashboard.


def reply(user: str, message: str) -> str:
    cache = conversations.pop(user, None) or make_prompt_cache(model)
    conversations[user] = cache
    text = ""
    for step in stream_generate(model, tokenizer, message, max_tokens=8, prompt_cache=cache):
        text += step.text
        confidence.append(step.logprobs[step.token])
    return text


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        message = self.rfile.read(int(self.headers["Content-Length"])).decode()
        text = reply(self.path, message)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{mx.get_active_memory() / 2**20:.1f} MiB  {text!r}\n".encode())

    def log_message(self, *_: object) -> None:
        """The replies are log enough."""


with HTTPServer(("127.0.0.1", options.port), Handler) as server:
    print(f"Listening on port {server.server_port}.", flush=True)
    server.serve_forever()
