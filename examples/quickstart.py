"""A list that keeps every activation, the log that shows it, and the sweep that ends it."""

import pyarray as pa
import pyarray.core as mx

weights = pa.track(mx.random.normal((512, 512)), "weights")
pa.pin(weights)

history = []
for step in range(3):
    hidden = mx.random.normal((2048, 512)) @ weights
    mx.eval(hidden)
    history.append(pa.track(hidden, f"hidden.{step}"))

pa.log_arrays(min_bytes=1024)
print(pa.sweep(), flush=True)
pa.log_arrays(min_bytes=1024)

try:
    history[0].sum()
except pa.FreedArrayError as error:
    print(f"FreedArrayError: {error}")
