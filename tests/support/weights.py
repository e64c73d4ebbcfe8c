"""Small models in safetensors files, and measuring a program with and without offloading."""

import gc
from contextlib import contextmanager
from types import SimpleNamespace

import mlx.core as mx
import numpy as np

import pyarray as pa
from pyarray._model import loader
from support.memory import active, bits

SIDE = 256
MATRIX = 4 * SIDE * SIDE
LAYERS = 16
MODEL = LAYERS * MATRIX


def noise(*shape, seed=0):
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return values / np.float32(np.sqrt(shape[-1]))


def save(path, **arrays):
    mx.save_safetensors(str(path), {name: mx.array(values) for name, values in arrays.items()})
    return str(path)


def save_layers(path, count=LAYERS, seed=0):
    return save(path, **{f"w{i:02}": noise(SIDE, SIDE, seed=seed + i) for i in range(count)})


def load_layers(path):
    layers = [array for _, array in sorted(mx.load(path).items())]
    mx.eval(layers)
    return layers


def tokens(count=2):
    return mx.array(noise(count, SIDE, seed=99))


def forward(layers, x=None):
    x = tokens() if x is None else x
    for weight in layers:
        x = mx.tanh(x @ weight.T)
    return x


def steps(layers, count=4):
    x = tokens()
    for _ in range(count):
        mx.eval(x := forward(layers, x))
    return x


@contextmanager
def offloading(room, **options):
    """A budget of `room` more than is active, which MLX's counter must confirm.

    It yields an object that has the bytes `read` and `spilled` once the block has ended.
    """
    gc.collect(0)
    limit, model = active() + room, loader.load()
    mx.clear_cache()
    mx.reset_peak_memory()
    before, done = model.offloaded(), SimpleNamespace()
    with pa.budget(limit, offload=True, **options):
        yield done
    assert options.get("soft") or mx.get_peak_memory() <= limit
    after = model.offloaded()
    done.read = after["read_bytes"] - before["read_bytes"]
    done.spilled = after["spilled_bytes"] - before["spilled_bytes"]


def same_within(room, program, **options):
    """Check that the program gives the same bits in this room. Returns what it read and spilled."""
    expected = bits(program())
    with offloading(room, **options) as done:
        found = bits(program())
    assert found == expected
    return done
