"""mlx-lm's own server with a scope around each request. It takes the server's own options:

    python examples/scoped_server.py --model HuggingFaceTB/SmolLM2-135M-Instruct

Whatever a request makes is freed when it ends, even if a hook or a log still refers to it. Needs
the `examples` extra.
"""

from typing import Any

from mlx_lm import server

import pyarray as pa


class ScopedGenerator(server.ResponseGenerator):
    def _is_batchable(self, *request: Any) -> bool:
        """A batch mixes the arrays of several requests, so that none could be freed by itself."""
        return False

    def _serve_single(self, *request: Any) -> None:
        # A request can add to these two, and the next one needs what it added.
        with (
            pa.pinned(self.model_provider, self.prompt_cache),
            pa.scope("request", include_untracked=True),
        ):
            super()._serve_single(*request)


if __name__ == "__main__":
    server.ResponseGenerator = ScopedGenerator
    server.main()
