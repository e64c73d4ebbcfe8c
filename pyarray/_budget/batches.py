"""Running a function over slices of data, each sized to the budget."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import setitem
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map

from pyarray._arrays import freed
from pyarray._arrays.array import Array
from pyarray._arrays.dtypes import stream_for
from pyarray._arrays.placeholder import in_transform
from pyarray._arrays.wrappers import evaluate
from pyarray._base import events
from pyarray._base.errors import BadTypeError, BadValueError, InUseError
from pyarray._base.text import format_bytes
from pyarray._config import device, limits, settings
from pyarray._holders import in_flight
from pyarray._lifetime.pins import pinned
from pyarray._lifetime.scope import scope
from pyarray._probe.probe import arrays_under, call_on

from . import guard
from .overrun import over_budget
from .pressure import make_room

Progress = Callable[[int, int], object]

_GROWTH = 8
# On the CPU, a batch past both of these only falls out of the processor's cache.
_CPU_ROWS, _CPU_BYTES = 128, 8 << 20
_streams = threading.local()


def iter_batches(
    fn: Callable[[Any], Any], data: Any, compile: bool = False, *, progress: Progress | None = None
) -> Iterator[Any]:
    """Yield the evaluated result of each batch in order, where `map_batches` would join them."""
    return _Job(fn, data, compile, progress).results()


def map_batches(
    fn: Callable[[Any], Any], data: Any, compile: bool = False, *, progress: Progress | None = None
) -> Any:
    """Run `fn` over slices of the first axis of `data`, within the budget, and join the results.

    `progress` is called with the rows done and the rows in all. This resets MLX's peak counter.
    """
    job = _Job(fn, data, compile, progress)
    joined = _Joined(job.rows)
    for result in job.results():
        joined.add(result, job.done)
        del result
    return joined.tree


def _leaves(tree: Any, what: str, *kinds: type) -> list[tuple[str, Any]]:
    leaves: Any = tree_flatten(tree)
    for key, leaf in leaves or [("", tree)]:
        if not isinstance(leaf, kinds) or not leaf.ndim:  # type: ignore[attr-defined]
            found = "has no axis" if isinstance(leaf, kinds) else f"is a {type(leaf).__name__}"
            raise BadTypeError(
                f"{what} must be an array with rows, or a list, tuple or dict of them, but "
                f"{repr(key) if key else 'it'} {found}."
            )
    return list(leaves)


class _Joined:
    """The results of all batches, filled in place.

    Joining them at the end would need twice the room.
    """

    def __init__(self, rows: int) -> None:
        self.tree: Any = None
        self._rows, self._done = rows, 0

    def add(self, result: Any, end: int) -> None:
        parts = _leaves(result, "For map_batches, what fn returns", mx.array)
        rows = end - self._done
        if self.tree is None and end == self._rows:
            self.tree = result
            return
        if self.tree is None:
            needed, budget = sum(part.nbytes for _, part in parts) * self._rows, guard.hard_limit()
            if budget and make_room(budget - needed) + needed > budget:
                problem = (
                    f"The result needs {format_bytes(needed)}, too much for a budget of "
                    f"{format_bytes(budget)}."
                )
                raise over_budget(problem, budget, "Stream it with pa.iter_batches.")
            self.tree = tree_map(self._allocate, result)
        wholes: Any = tree_flatten(self.tree)
        expected = [(k, a.dtype, (len(a) // self._rows * rows, *a.shape[1:])) for k, a in wholes]
        if (found := [(key, part.dtype, part.shape) for key, part in parts]) != expected:
            raise BadValueError(
                f"Cannot join the results: going by the first row, {rows} rows should give "
                f"{expected}, not {found}. For results that depend on the batch, use iter_batches."
            )
        for (_, whole), (_, part) in zip(wholes, parts, strict=True):
            start = len(whole) // self._rows * self._done
            place = slice(start, start + len(part))
            call_on(stream_for(whole.dtype), partial(setitem, whole, place, part))
        evaluate(self.tree)
        self._done = end

    def _allocate(self, row: mx.array) -> mx.array:
        shape = (len(row) * self._rows, *row.shape[1:])
        return mx.zeros(shape, row.dtype, stream=stream_for(row.dtype))


class _Job:
    def __init__(self, fn: Any, data: Any, compile: bool, progress: Progress | None) -> None:
        import numpy as np

        if not callable(fn) or not (progress is None or callable(progress)):
            raise BadTypeError("Write map_batches(fn, data), with functions as fn and progress.")
        leaves = _leaves(data, "The data", mx.array, np.ndarray)
        if len({len(leaf) for _, leaf in leaves}) > 1:
            lengths = ", ".join(f"{key!r} has {len(leaf)}" for key, leaf in leaves[:8])
            raise BadValueError(f"Every array in the data must have as many rows, but {lengths}.")
        freed.refuse_freed([data])
        self.rows, self.done = len(leaves[0][1]), 0
        self._name = getattr(fn, "__qualname__", type(fn).__name__)
        self._fn = settings.compiled(fn) if compile else fn
        self._data, self._progress = data, progress
        config = settings.current()
        row = max(1, sum(leaf.nbytes for _, leaf in leaves) // max(1, self.rows))
        self._most = max(1, config.max_batch_bytes // row)
        self._least = min(self._most, -(-config.min_batch_bytes // row))
        self._on_cpu = mx.default_device().type == mx.cpu
        parallel = config.parallel_fallback and self._on_cpu
        self._lanes = (config.cpu_threads or device.cores()) if parallel else 1

    def results(self) -> Iterator[Any]:
        if in_transform():
            raise InUseError(
                "Batches are evaluated, so they cannot run inside grad, compile or vmap."
            )
        evaluate(self._data)
        waiting: list[Any] = []
        with pinned(waiting, self._data):  # The caller, or fn, may sweep between two batches.
            for rows in self._batches(waiting):
                self.done += rows
                if self._progress:
                    self._progress(self.done, self.rows)
                yield waiting.pop(0)

    def _batches(self, results: list[Any]) -> Iterator[int]:
        """Run the batches.

        Add each one's result to `results`, and then yield its number of rows.
        """
        per_row, sizes = 0.0, [min(1, self.rows)]
        while not per_row or self.done < self.rows:
            budget, limit = guard.in_force(), guard.hard_limit()
            in_flight.wait()
            before = make_room(budget - int(2 * per_row))
            if per_row:
                sizes = self._plan(budget - before, per_row, sum(sizes))
            if not sizes and limit and before + per_row > limit:
                raise self._no_room(int(per_row), before, limit)
            sizes = sizes or [1]
            needed = self._round(results, sizes, before, budget)
            if sum(sizes) == 1 and limit and before + needed > limit:
                results.clear()
                raise self._no_room(needed, before, limit)
            if not per_row:
                # What stays, such as weights that were loaded on first use, is no cost of a row.
                returned = mx.get_array_buffer_size(arrays_under(results))
                needed -= max(0, mx.get_active_memory() - before - returned)
            per_row = max(1, needed) / max(1, sum(sizes))
            yield from sizes

    def _plan(self, room: int, per_row: float, last: int) -> list[int]:
        """Return the rows of each batch to run next, side by side.

        Half of the room is left spare.
        """
        if per_row > room and last == 1:
            return []
        rows = max(1, min(int(room / per_row / 2), max(_GROWTH * last, self._least)))
        lanes = max(1, min(self._lanes, rows // self._least))
        each = rows // lanes
        if self._on_cpu:
            each = min(each, max(_CPU_ROWS, int(_CPU_BYTES / per_row)))
        # Sizes that repeat can reuse buffers and traces.
        each = min(self._most, max(1 << each.bit_length() - 1, min(rows, self._least)))
        return [min(each, self.rows - start) for start in range(self.done, self.rows, each)[:lanes]]

    def _round(self, results: list[Any], sizes: list[int], before: int, budget: int) -> int:
        """Run batches side by side, add their results, and return the memory they took."""
        reports, start, streams = [], self.done, _side_by_side(len(sizes))
        mx.reset_peak_memory()
        try:
            # Below its limit MLX allocates ahead of its work, which hides what one row needs.
            ahead = max(0, budget - before) // 2 if sum(sizes) > 1 else 0
            limits.cap(self, before + ahead)
            for rows, stream in zip(sizes, streams, strict=True):
                endings = events.begin("batch", self._name)
                with _default(stream), scope() as opened:
                    results.append(opened.keep(self._fn(self._slice(start, rows))))
                reports.append((endings, opened.result, {"start": start, "rows": rows}))
                start += rows
            evaluate(results)
            for stream in streams:
                mx.synchronize(stream)
        finally:
            limits.cap(self, None)
        needed = mx.get_peak_memory() - before
        for report in reports:
            events.end(*report)
        return needed

    def _slice(self, start: int, rows: int) -> Any:
        from pyarray._arrays.convert import convert  # It imports NumPy.

        def cut(leaf: Any) -> Array:
            part = call_on(stream_for(leaf.dtype), lambda: leaf[start : start + rows])
            return Array(convert(part, warn=False))

        return tree_map(cut, self._data)

    def _no_room(self, needed: int, before: int, budget: int) -> MemoryError:
        problem = (
            f"One row needs {format_bytes(needed)}, but only "
            f"{format_bytes(max(0, budget - before))} of the budget "
            f"of {format_bytes(budget)} is free."
        )
        return over_budget(problem, budget, "Hold less, make rows smaller, or raise the budget.")


@contextmanager
def _default(stream: mx.Stream) -> Iterator[None]:
    """Make the stream this thread's default. Unlike `mx.stream`, this affects no other thread."""
    earlier = mx.default_stream(stream.device)
    try:
        mx.set_default_stream(stream)
        yield
    finally:
        mx.set_default_stream(earlier)


def _side_by_side(count: int) -> list[mx.Stream]:
    """Return this many streams on which to run batches side by side.

    They are reused, since each stream has a system thread that never ends.
    """
    made = vars(_streams).setdefault("made", [])
    made += [mx.new_stream(mx.cpu) for _ in range(count - 1 - len(made))]
    return [mx.default_stream(mx.default_device()), *made[: count - 1]]
