"""The checks of `pyarray doctor`. Run as a module, this file runs the one that it is given."""

import functools
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from numpy.typing import NDArray

from pyarray._base.errors import InUseError, PyArrayError
from pyarray._base.text import format_bytes
from pyarray._budget.guard import budget
from pyarray._config import device
from pyarray._holders import in_flight
from pyarray._inspection.snapshot import snapshot
from pyarray._lifetime.pins import pinned
from pyarray._lifetime.scope import scope
from pyarray._lifetime.sweep import free, sweep
from pyarray._peaks.estimate import estimate
from pyarray._probe import probe

ESTIMATES = "an estimate matches a measured peak"
_SIDE = 1024
_MATRIX = 4 * _SIDE * _SIDE
# Covers scalars, and buffers that are rounded up to pages.
_SLACK = 64 << 10
# A GPU's kernels have working space that is not modelled. A matrix too many or too few still shows.
_ESTIMATE_SLACK = _MATRIX // 4
# A plain gradient keeps a matrix for each layer.
_LAYERS = 24
# A GPU may multiply float32 matrices in TF32, which keeps about three digits.
_ROUNDING = 0.02
_COMPARED_ROWS = 16


def _expect(holds: object, problem: str) -> None:
    if not holds:
        raise PyArrayError(problem)


def _expect_size(what: str, found: int, expected: int, slack: int = _SLACK) -> None:
    _expect(
        abs(found - expected) <= slack,
        f"{what} is {format_bytes(found)}, not {format_bytes(expected)}.",
    )


def _expect_values(found: mx.array, expected: NDArray[np.floating]) -> None:
    """Compare with NumPy, since two of MLX's results agree even if it computed nothing."""
    is_close = np.allclose(np.array(found), expected, rtol=_ROUNDING, atol=0)
    _expect(is_close and expected.any(), "It differs from NumPy's result.")


def _expect_within(limit: int) -> None:
    peak = mx.get_peak_memory()
    _expect(
        peak <= limit,
        f"Its peak is {format_bytes(peak)}, over the budget of {format_bytes(limit)}.",
    )


def _matrix(value: float = 1.0) -> mx.array:
    matrix = mx.contiguous(mx.full((_SIDE, _SIDE), value))
    mx.eval(matrix)
    return matrix


def _active() -> int:
    in_flight.wait()
    return mx.get_active_memory()


def _births() -> None:
    older = _matrix()
    with scope(include_untracked=True) as opened:
        made = [older + 1, mx.exp(older), older.T, mx.compile(mx.sin)(older), mx.array([1])]
    count = len(opened.result.freed)
    _expect(count == len(made), f"A scope made {len(made)} arrays, and freed {count}.")
    _expect(older.min().item() == 1, "A scope changed an array that is older than it.")


def _freeing() -> None:
    unread, read = _matrix(), _matrix(2.0)
    pending, before = read + 1, _active()
    result = free(unread, read)
    _expect_size("The fall in active memory", before - _active(), _MATRIX)
    _expect_size("released_bytes", result.released_bytes, _MATRIX)
    _matrix(9.0)
    _expect(mx.all(pending == 3).item(), "A graph built before the free gave another value.")
    free(mx.array([[1.0]], mx.float64))


def _guards() -> None:
    kept, viewed = _matrix(2.0), _matrix(3.0)
    view = np.asarray(viewed)

    def loss(x: mx.array) -> mx.array:
        square = x * x
        sweep(include_untracked=True)
        return square

    _expect(mx.grad(loss)(mx.array(3.0)).item() == 6, "A sweep inside grad changed the gradient.")
    mx.eval(mx.random.normal())
    with pinned(kept):
        sweep(include_untracked=True)
    mx.eval(_matrix(9.0), mx.random.normal())
    _expect(kept.max().item() == 2, "A sweep changed a pinned array.")
    _expect(view.max() == viewed.max().item() == 3, "A sweep changed what a NumPy view reads.")
    _expect(_is_safe_on_another_thread(kept), "An array that another thread holds was freed.")


def _is_safe_on_another_thread(array: mx.array) -> bool:
    meeting = threading.Barrier(2)

    def hold(held: mx.array) -> None:
        meeting.wait()
        meeting.wait()

    threading.Thread(target=hold, args=(array,)).start()
    meeting.wait()
    try:
        return not free(array).freed
    except InUseError:
        return True
    finally:
        meeting.wait()


def _counters() -> None:
    matrix, side = _matrix(), mx.new_stream(mx.default_device())
    row = matrix[0]
    total = mx.sum(mx.matmul(matrix, matrix, stream=side), stream=side)
    mx.async_eval(total, row)
    totals = snapshot().totals
    _expect_size("What arrays hold", totals.reachable_bytes, _MATRIX)
    _expect_size("Active memory after work on another stream", totals.active_bytes, _MATRIX)


def _estimates() -> None:
    matrix = _matrix()
    total = mx.concatenate([mx.exp(-matrix), matrix * 2, matrix[:8] @ matrix]).sum()
    before, predicted = _active(), estimate(total)
    mx.reset_peak_memory()
    mx.eval(total)
    measured = mx.get_peak_memory() - before
    _expect_size("The measured peak", measured, predicted.bytes, _ESTIMATE_SLACK)


def _fitting() -> None:
    def mask(layer: int) -> mx.array:
        return mx.random.bernoulli(0.9, (_SIDE,), key=mx.random.key(layer))

    def loss(x: mx.array) -> mx.array:
        for layer in range(_LAYERS):
            x = mx.sin(x) * mask(layer)
        return x.sum()

    matrix = _matrix()
    plain = mx.grad(loss)(matrix)
    mx.eval(plain)
    limit = _active() + _LAYERS // 2 * _MATRIX
    mx.reset_peak_memory()
    with budget(limit, fit=True):
        mx.eval(fitted := mx.grad(loss)(matrix))
    _expect_within(limit)
    _expect(bytes(fitted) == bytes(plain), "It differs from the plain gradient.")
    row, expected = np.ones(_SIDE), np.ones(_SIDE)
    for layer in range(_LAYERS):
        kept = np.array(mask(layer))
        row, expected = np.sin(row) * kept, expected * np.cos(row) * kept
    _expect_values(fitted, expected)


def _chunking() -> None:
    def loss() -> mx.array:
        logits = mx.fast.rms_norm(states, None, 1e-5) @ weights
        return nn.losses.cross_entropy(logits, mx.arange(_SIDE))

    draw = np.random.default_rng(0).standard_normal
    rows, matrix = draw((_SIDE, 8), np.float32), draw((8, _LAYERS * _SIDE), np.float32)
    states, weights = mx.array(rows), mx.array(matrix)
    mx.eval(plain := loss())
    limit = _active() + _LAYERS // 4 * _MATRIX
    mx.reset_peak_memory()
    with budget(limit, chunk=True):
        mx.eval(chunked := loss())
    _expect_within(limit)
    _expect(bool(mx.allclose(chunked, plain, _ROUNDING)), "It differs by more than rounding.")
    first = rows[:_COMPARED_ROWS]
    logits = first / np.sqrt(np.square(first).mean(1, keepdims=True)) @ matrix
    _expect_values(chunked[:_COMPARED_ROWS], np.log(np.exp(logits).sum(1)) - logits.diagonal())


def _offloading() -> None:
    draw, side = np.random.default_rng(0).standard_normal, _SIDE // 4
    experts = np.abs(draw((_LAYERS, side, side), np.float32)) / side
    layers = {str(i): mx.array(expert.T) for i, expert in enumerate(experts)}
    picks, limit = [5, 2], _LAYERS // 3 * experts[0].nbytes
    with tempfile.TemporaryDirectory() as folder:
        file = f"{folder}/model.safetensors"
        mx.save_safetensors(file, layers | {"experts": mx.array(experts)})
        del layers
        limit += _active()
        mx.reset_peak_memory()
        with budget(limit, offload=True):
            weights: Any = mx.load(file)
            x = mx.ones((1, side))
            for i in range(_LAYERS):
                x = x @ weights[str(i)].T
            mx.eval(x := mx.gather_mm(x, weights["experts"], rhs_indices=mx.array(picks)))
    _expect_within(limit)
    _expect_values(x, functools.reduce(np.matmul, experts, np.ones((1, side))) @ experts[picks])


def _process() -> None:
    matrices, before = [_matrix()], probe.process_bytes()
    matrices += [_matrix() for _ in range(16)]
    grown = probe.process_bytes() - before
    _expect(
        grown > 8 * _MATRIX,
        f"{format_bytes(16 * _MATRIX)} of arrays grew it by {format_bytes(grown)}.",
    )


def _own_device() -> None:
    def compute() -> tuple[object, mx.Device]:
        with ThreadPoolExecutor(1) as other:
            seen = other.submit(mx.default_device).result()
        return (mx.array(1.5, mx.float64) * 2).item(), seen

    value, seen = probe.call_on(mx.Device(mx.cpu), compute)
    _expect(value == 3, f"Twice 1.5 is {value} in float64.")
    _expect(seen.type == mx.gpu, f"Another thread's default device became {seen}.")


def for_this_machine() -> dict[str, Callable[[], None]]:
    checks = {
        "the probe sees births": _births,
        "a free returns memory and changes no value": _freeing,
        "the guards hold": _guards,
        "the counters add up": _counters,
    }
    if not mx.cuda.is_available():  # Its buffers are on the card.
        checks["the process's size counts MLX's buffers"] = _process
    if device.has_gpu():
        checks["one thread can use the CPU while the others use the GPU"] = _own_device
    return checks | {
        ESTIMATES: _estimates,
        "a fitted gradient has the same bits, and meets its budget": _fitting,
        "a loss in pieces has the same values, and meets its budget": _chunking,
        "an offloaded model has NumPy's values, and meets its budget": _offloading,
    }


if __name__ == "__main__":
    try:
        for_this_machine()[sys.argv[1]]()
    except PyArrayError as error:
        sys.exit(str(error))
