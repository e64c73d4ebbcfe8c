"""A small model with a large peak. `pyarray run examples/long_prompt.py` says why."""

import mlx.core as mx
import mlx.nn as nn


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(32_768, 32)

    def __call__(self, tokens: mx.array) -> mx.array:
        return self.embed.as_linear(self.embed(tokens))


model = Model()
mx.eval(model)
prompt = mx.arange(1600)[None]
print(model(prompt)[0, -1].argmax().item())
