"""Serve requests with unmodified mlx-lm while a list keeps every prompt cache.

Needs the `examples` extra, and downloads a 270 MB model on its first run. To use another, name it:

    python examples/serve_llm.py openai-community/gpt2
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import mlx.core as mx
from mlx_lm import generate, load
from mlx_lm.generate import generation_stream
from mlx_lm.models.cache import make_prompt_cache

import pyarray as pa

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "Name a prime number.", "What do bees make?"]


def active_memory() -> int:
    mx.synchronize(generation_stream)  # mlx-lm computes one token ahead, and no scope waits for it.
    return mx.get_active_memory()


def serve(model: Any, tokenizer: Any, around: Callable[[], AbstractContextManager]) -> list[str]:
    caches, answers = [], []
    for question in QUESTIONS:
        prompt = f"Q: {question}\nA:"
        if tokenizer.has_chat_template:
            messages = [{"role": "user", "content": question}]
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        before = active_memory()
        with around():
            caches.append(make_prompt_cache(model))  # The leak.
            answer = generate(model, tokenizer, prompt, max_tokens=8, prompt_cache=caches[-1])
        print(f"  {(active_memory() - before) / 2**20:+.1f} MiB  {answer!r}", flush=True)
        answers.append(answer)
    return answers


def main() -> None:
    model, tokenizer = load(sys.argv[1] if sys.argv[1:] else MODEL)
    print("Without pyarray:")
    plain = serve(model, tokenizer, nullcontext)

    print("With the model pinned and a scope around each request:")
    pa.pin(pa.track(model, "model"))
    scoped = serve(model, tokenizer, lambda: pa.scope("request", include_untracked=True))

    print("The text is", "identical." if scoped == plain else "different.", flush=True)
    pa.log_arrays(limit=5)


if __name__ == "__main__":
    main()
