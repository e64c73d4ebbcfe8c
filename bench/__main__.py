"""Print every measurement, or those of the groups named, as a Markdown table."""

import multiprocessing
import platform
import sys

import mlx.core as mx

from .measure import print_group

GROUPS = [
    "operators",
    "peers",
    "scopes",
    "decode",
    "run",
    "tokens",
    "beside",
    "loading",
    "peaks",
    "sizing",
    "fit",
    "chunk",
    "offload",
    "batches",
    "serving",
    "report",
    "scaling",
]

if unknown := set(sys.argv[1:]) - set(GROUPS):
    sys.exit(f"No group {unknown.pop()!r}. Choose from: {', '.join(GROUPS)}.")
print(f"Python {platform.python_version()}, MLX {mx.__version__}, {mx.default_device()}\n")
print("| Work | Ratio | Target | Measured |\n|---|---|---|---|", flush=True)
# Each group has a process of its own. What earlier groups left would slow every search of the heap,
# and Linux counts a parent's peak size in that of each child.
for group in sys.argv[1:] or GROUPS:
    process = multiprocessing.get_context("spawn").Process(target=print_group, args=(group,))
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(f"The group {group!r} failed.")
