"""Print every measurement, or those of the groups named, as a Markdown table."""

import importlib
import platform
import sys

import mlx.core as mx

GROUPS = [
    "operators",
    "peers",
    "scopes",
    "decode",
    "run",
    "tokens",
    "beside",
    "peaks",
    "sizing",
    "fit",
    "chunk",
    "batches",
    "serving",
    "report",
    "scaling",
]

if unknown := set(sys.argv[1:]) - set(GROUPS):
    sys.exit(f"No group {unknown.pop()!r}. Choose from: {', '.join(GROUPS)}.")
print(f"Python {platform.python_version()}, MLX {mx.__version__}, {mx.default_device()}\n")
print("| Work | Ratio | Target | Measured |\n|---|---|---|---|")
for group in sys.argv[1:] or GROUPS:
    for row in importlib.import_module(f"bench.{group}").rows():
        missed = row.target and round(row.ratio, 2) > row.target
        target = f"{row.target:.2f}x{' (missed)' if missed else ''}" if row.target else ""
        print(f"| {row.work} | {row.ratio:.2f}x | {target} | {row.detail} |", flush=True)
