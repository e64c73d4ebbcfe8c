"""Checking that some arrays' memory comes back."""

import weakref
from bisect import bisect_right
from collections import Counter

import mlx.core as mx

from pyarray._base.errors import BadValueError
from pyarray._base.text import printable
from pyarray._holders.arguments import holders_only
from pyarray._holders.paths import folded
from pyarray._inspection import sites
from pyarray._inspection.buffers import buffer_size, buffers_of
from pyarray._inspection.census import add_up, everything, is_live
from pyarray._inspection.survey import Surveyor
from pyarray._inspection.why import COMPILED, PENDING, keepers, why
from pyarray._inspection.wording import size
from pyarray._native import probe

# A few scalars come and go in any block.
_SLACK = 1 << 10
_MOST_HOLDERS = 10


class Release:
    """What `assert_released` returns. It refers to the arrays weakly, and not to their holders."""

    def __init__(self, objs: tuple[object, ...]) -> None:
        arrays = probe.arrays_under(holders_only(objs, "watch"))
        arrays = [array for array in arrays if is_live(array) and buffer_size(array)]
        if not arrays:
            raise BadValueError(
                "No array under these has any memory, so there is nothing to check. Pass the "
                "model or its arrays, and evaluate them first."
            )
        self._arrays = list(map(weakref.ref, arrays))

    def __enter__(self) -> None:
        mx.synchronize()
        arrays = self._alive()
        self._bytes = mx.get_array_buffer_size(arrays)
        self._sharers: list[weakref.ref[mx.array]] = []
        self._graphs: list[weakref.ref[mx.array]] = []
        self._compiled: list[str] = []
        for keeper, how in keepers(arrays):
            if how == COMPILED:
                self._compiled += why(keeper)[:1]
            else:
                (self._graphs if how == PENDING else self._sharers).append(weakref.ref(keeper))  # type: ignore[arg-type]
        self._before = add_up(buffers_of(everything()))
        sites.start_recording(self, None)
        self._began = probe.counters()[0]
        self._places = sorted(
            ((probe.address(a), a.nbytes, probe.life(a)) for a in arrays),
            key=lambda place: place[0],
        )

    def __exit__(self, kind: object, *exc_info: object) -> None:
        __tracebackhide__ = True
        try:
            problem = None if kind else self._problem()
        finally:
            probe.unwatch(self)
        if problem:
            raise AssertionError(problem)

    def _alive(self) -> list[mx.array]:
        return _with_data(self._arrays)

    def _is_new_view(self, array: mx.array) -> bool:
        """Whether it lies in one of our arrays that an operation in the block took.

        If none did, it only reuses a buffer that was given back.
        """
        if probe.order(array) <= self._began or not buffer_size(array):
            return False
        address = probe.address(array)
        index = bisect_right(self._places, address, key=lambda place: place[0]) - 1
        start, length, life = self._places[max(0, index)]
        is_view = array.nbytes < (buffer_size(array) or 0) or array.nbytes == length
        return (
            start <= address < start + length and is_view and bool(life and life.used >= self._began)
        )

    def _problem(self) -> str | None:
        mx.synchronize()
        sample, arrays, paths, buffers = Surveyor().survey()
        known = set(map(id, self._alive() + _with_data(self._sharers)))
        held = Counter[str]()
        counted = set()
        for array, path, owner in zip(arrays, paths, buffers.owners, strict=True):
            if owner not in counted and (id(array) in known or self._is_new_view(array)):
                counted.add(owner)
                held["".join(s.pattern or s.text for s in folded(path))] += buffers.owned[owner]
        lines = [
            f"  {size(n):>11}  held by {printable(name)}"
            for name, n in held.most_common(_MOST_HOLDERS)
        ]
        if any(name.startswith("<cycle>") for name in held):
            lines.append(
                "A <cycle> waits for the garbage collector: break it, or call gc.collect()."
            )

        left = max(0, self._bytes - held.total())
        hidden = min(left, sample.totals.unowned_bytes - self._before.unowned_bytes)
        if hidden > _SLACK:
            pending = [a for a in arrays if buffer_size(a) is None and self._may_need_ours(a)]
            names = [f"{name} ({PENDING})" for array in pending[:3] for name in why(array)[:1]]
            names += [f"{name} ({COMPILED})" for name in self._compiled]
            suspects = ", ".join(names) or "a pending graph or a compiled function"
            lines.append(f"  {size(hidden):>11}  held with no array, by {printable(suspects)}")
        hidden = hidden if hidden > _SLACK else 0
        cached = min(left - hidden, sample.totals.cache_bytes - self._before.cache_bytes)
        if cached > _SLACK:
            lines.append(
                f"  {size(cached):>11}  only went to MLX's buffer cache: call mx.clear_cache()"
            )
        stayed = held.total() + hidden + (cached if cached > _SLACK else 0)
        if not stayed:
            return None
        return "\n".join([f"{size(stayed)} of {size(self._bytes)} was not released.", *lines])

    def _may_need_ours(self, pending: mx.array) -> bool:
        return probe.order(pending) > self._began or any(ref() is pending for ref in self._graphs)


def _with_data(refs: list[weakref.ref[mx.array]]) -> list[mx.array]:
    arrays = [ref() for ref in refs]
    return [a for a in arrays if a is not None and is_live(a) and buffer_size(a)]
