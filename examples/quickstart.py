"""A typed constructor, a pin, the log, a sweep, and the error of a freed array."""

import pyarray as pa
import pyarray.core as mx  # mlx.core, with every result tracked

weights = pa.from_values(range(1024), dtype=mx.float32, name="weights")  # Checks each value.
pa.pin(weights)  # It is never freed, until pa.unpin(weights).
hidden = pa.track(mx.ones((2048, 1)) * weights, "hidden")
mx.eval(hidden)

pa.log_arrays(min_bytes=1024)  # What is alive, largest first.
print(pa.sweep())  # Frees what is not pinned, whatever still refers to it.
try:
    hidden.sum()
except pa.FreedArrayError as error:
    print(error)
