"""Replaying a graph under a GPU's rules."""

import re
from pathlib import Path

import mlx.core as mx

from pyarray._model import loader
from support.memory import ready

M1, M1_MAX, M5, H100 = "applegpu_g13g", "applegpu_g13s", "applegpu_g17g", "sm_90"


def installed_primitives():
    headers = Path(mx.__file__).parent.glob("include/mlx/**/*primitives.h")
    text = "".join(header.read_text() for header in headers)
    bases = dict(re.findall(r"class (?:MLX_API )?(\w+)\s*:\s*public (\w+)", text))
    return set(bases) - set(bases.values())


def on_gpu(array, architecture=M1):
    model = loader.load()
    return model.on_gpu(model.read([array]), architecture)


def rise(array, architecture=M1):
    return loader.load().rise(on_gpu(array, architecture), headroom=1 << 60)


def dense(*shape, dtype=mx.float32):
    array = ready(mx.zeros(shape, dtype))
    mx.synchronize()  # Until then a command buffer may hold it too.
    return array


def chain(length, elements):
    """Each step has a buffer of its own, which a GPU holds until the step's task has run."""
    x = mx.arange(elements)
    for _ in range(length):
        x = mx.cumsum(x)
    return x
