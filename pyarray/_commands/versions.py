"""The installed versions of pyarray, MLX and Python."""

import platform
from importlib.metadata import version

import mlx.core as mx


def versions() -> str:
    mlx = vars(mx)["__version__"]
    return f"pyarray {version('pyarray')}, MLX {mlx}, Python {platform.python_version()}"
