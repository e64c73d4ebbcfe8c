"""mlx-lm's own server, with a scope around each request and a budget that evicts.

    python examples/scoped_server.py --model HuggingFaceTB/SmolLM2-135M-Instruct --budget "2 GiB"

Whatever a request makes is freed when it ends, even if a hook or a log still refers to it. Near the
budget, the prompt cache gives way. A request that still would not fit fails, and the others go on.
It takes the server's own options too. Needs the `examples` extra.
"""

import argparse
import sys
from typing import Any

import mlx.core as mx
from mlx_lm import server

import pyarray as pa


class ScopedGenerator(server.ResponseGenerator):
    budget: str | None = None

    def _is_batchable(self, *request: Any) -> bool:
        """A batch mixes the arrays of several requests, so that none could fail by itself."""
        return False

    def _generate(self) -> None:
        with pa.budget(self.budget, strict=True, on_pressure=self._evict):
            super()._generate()

    def _evict(self, needed_bytes: int) -> None:
        """An entry gives nothing back while this request shares it, so go by MLX's counter."""
        target = mx.get_active_memory() - needed_bytes
        while len(self.prompt_cache) and mx.get_active_memory() > target:
            self.prompt_cache.trim_to(n_sequences=len(self.prompt_cache) - 1)

    def _serve_single(self, *request: Any) -> None:
        # A request can add to these two, and the next one needs what it added.
        with (
            pa.pinned(self.model_provider, self.prompt_cache),
            pa.scope("request", include_untracked=True),
        ):
            super()._serve_single(*request)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--budget")
    ours, sys.argv[1:] = parser.parse_known_args()
    ScopedGenerator.budget = ours.budget
    server.ResponseGenerator = ScopedGenerator
    server.main()
