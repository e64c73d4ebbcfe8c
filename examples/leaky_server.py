"""A small server with two leaks. Record it and draw it:

pyarray run -o run.jsonl examples/leaky_server.py && pyarray report run.jsonl
"""

import mlx.core as mx
import mlx.nn as nn

import pyarray as pa

vocabulary = nn.Embedding(12_000, 256)
model = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.LayerNorm(256))
mx.eval(vocabulary, model)
summaries, drift = {}, mx.array(0.0)

for request in range(30):
    with pa.scope("request"):
        states = model(vocabulary(mx.random.randint(0, 12_000, (8, 128))))
        summaries[request] = states[0, -1]
        scores = states[:, 0] @ vocabulary.weight.T
        mx.eval(summaries, scores)
        drift = 0.9 * drift + 0.1 * scores.max()
    pa.mark(f"request {request}")
