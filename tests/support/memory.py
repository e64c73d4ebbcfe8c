"""Making arrays of known sizes, and reading MLX's counters."""

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

import pyarray as pa
from support.backend import ON_GPU

MIB = 1 << 20


def active():
    mx.synchronize()
    return mx.get_active_memory()


def ready(tree):
    mx.eval(tree)
    if ON_GPU:  # A command buffer holds its inputs for a moment after `eval` has returned.
        mx.synchronize()
    return tree


def is_pending(array):
    try:
        return mx.get_array_buffer_size(array) is None
    except ValueError:
        return True


def measured_rise(arrays):
    before = active()
    mx.clear_cache()  # A buffer from it can be larger than was asked for.
    mx.reset_peak_memory()
    mx.eval(arrays)
    mx.synchronize()
    return max(0, mx.get_peak_memory() - before)


def peak_of(program, path=None):
    mx.reset_peak_memory()
    with pa.record(path) as recording:
        program()
    peak = recording.report.peak
    assert peak.measured and peak.bytes == mx.get_peak_memory()
    return peak


def bits(tree):
    return [bytes(mx.contiguous(array)) for _, array in tree_flatten(tree)]


def plain_megabyte(value=1.0):
    return ready(mx.contiguous(mx.full((MIB // 4,), value)))


def megabyte(value=1.0, name=None):
    return pa.track(plain_megabyte(value), name)


def fresh(parameter):
    """An MLX array in a test's parameters is made late, or another test's sweep would free it."""
    return parameter() if callable(parameter) else parameter


def about(size):
    return pytest.approx(size, abs=MIB // 64)


def dlpack_view(array):
    """Unasked, MLX exports a GPU's buffer, which NumPy refuses."""
    return np.from_dlpack(array, device="cpu")


def has_data(array):
    return getattr(array, "valid", True) and mx.eval(array) is None
