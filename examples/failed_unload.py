"""A model that is dropped, and whose memory does not come back."""

import mlx.core as mx
import mlx.nn as nn

import pyarray as pa

models = {"chat": nn.Sequential(nn.Embedding(8192, 512), nn.Linear(512, 8192))}
output_layer = models["chat"].layers[1]
start_token = models["chat"].layers[0].weight[:1]
mx.eval(models, start_token)

holders = pa.why(models["chat"], shared=True)
before = mx.get_active_memory()
del models["chat"]
mx.clear_cache()
print(f"Unloading gave back {before - mx.get_active_memory()} bytes. It was held by:")
print(*holders, sep="\n")
