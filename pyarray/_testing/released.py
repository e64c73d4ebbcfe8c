"""Checking that some arrays' memory comes back."""

import weakref
from bisect import bisect_right
from collections import Counter
from operator import attrgetter
from typing import NamedTuple

import mlx.core as mx

from pyarray._arrays.graph import buffer_size
from pyarray._arrays.live import is_live
from pyarray._base.errors import BadValueError
from pyarray._base.paths import Via, folded, general, spelled
from pyarray._base.text import ONLY_SCALARS, format_bytes, printable
from pyarray._holders import in_flight
from pyarray._holders.arguments import holders_only
from pyarray._inspection import sites
from pyarray._inspection.census import current_totals
from pyarray._inspection.rows import LiveSample
from pyarray._inspection.sampler import Sampler
from pyarray._inspection.why import COMPILED, PENDING, keepers, why
from pyarray._probe import probe

_MOST_LINES = 12


class _Place(NamedTuple):
    """Where one of the arrays had its data."""

    start: int
    length: int
    life: probe.Life | None


class Release:
    """The block that `assert_released` returns.

    It refers to the arrays weakly, and to no holder.
    """

    def __init__(self, objs: tuple[object, ...]) -> None:
        self._arrays = list(map(weakref.ref, probe.arrays_under(holders_only(objs, "watch"))))
        if not _with_data(self._arrays):
            raise BadValueError(
                "No array under these has any memory, so there is nothing to check. Pass the "
                "model or its arrays, and evaluate them first."
            )

    def __enter__(self) -> None:
        probe.check()
        in_flight.wait()
        arrays = _with_data(self._arrays)
        self._bytes = mx.get_array_buffer_size(arrays)
        self._graphs: list[weakref.ref[mx.array]] = []
        self._compiled: list[str] = []
        for keeper, how in keepers(arrays):
            if how == COMPILED:
                self._compiled += why(keeper)[:1]
            else:
                (self._graphs if how == PENDING else self._arrays).append(weakref.ref(keeper))
        self._before = current_totals()
        sites.start_recording(self, None)
        self._began = probe.counters().ticks
        places = [_Place(probe.address(a), a.nbytes, probe.life(a)) for a in arrays]
        self._places = sorted(places, key=attrgetter("start"))

    def __exit__(self, kind: object, *exc_info: object) -> None:
        __tracebackhide__ = True
        try:
            stayed = [] if kind else self._stayed()
        finally:
            probe.unwatch(self)
        if stayed:
            total = sum(amount for amount, _ in stayed)
            lines = [
                f"  {format_bytes(n):>11}  {printable(where)}" for n, where in stayed[:_MOST_LINES]
            ]
            headline = f"{format_bytes(total)} of {format_bytes(self._bytes)} was not released."
            raise AssertionError("\n".join([headline, *lines]))

    def _stayed(self) -> list[tuple[int, str]]:
        """Return each amount that did not come back, with a description of what keeps it."""
        is_settled = in_flight.wait()
        live = Sampler().take(with_rows=False)
        stayed, now = self._with_arrays(live), live.sample.totals
        left = self._bytes - sum(amount for amount, _ in stayed)
        if (hidden := min(left, now.unowned_bytes - self._before.unowned_bytes)) > ONLY_SCALARS:
            doubt = "" if is_settled else ", or by work in flight on another thread"
            stayed.append(
                (
                    hidden,
                    f"held with no array, by {self._likely_holders(live.census.arrays)}{doubt}",
                )
            )
            left -= hidden
        if (cached := min(left, now.cache_bytes - self._before.cache_bytes)) > ONLY_SCALARS:
            stayed.append((cached, "only went to MLX's buffer cache: call mx.clear_cache()"))
        return stayed

    def _with_arrays(self, live: LiveSample) -> list[tuple[int, str]]:
        known, counted, held = set(map(id, _with_data(self._arrays))), set(), Counter[str]()
        for array, path, owner in zip(
            live.census.arrays, live.paths, live.census.buffers.owners, strict=True
        ):
            if owner not in counted and (id(array) in known or self._is_new_view(array)):
                counted.add(owner)
                where = f"held by {spelled(general(folded(path)))}"
                if path[0].via is Via.CYCLE:
                    where += ": break the cycle, or call gc.collect()"
                held[where] += live.census.buffers.owned[owner]
        return [(amount, where) for where, amount in held.most_common()]

    def _is_new_view(self, array: mx.array) -> bool:
        """Whether the array is a view, made in the block, of one of the watched arrays."""
        born = probe.order(array)
        if born <= self._began or not buffer_size(array):
            return False
        address = probe.address(array)
        index = bisect_right(self._places, address, key=attrgetter("start")) - 1
        start, length, life = self._places[index]
        if not life or not start <= address < start + length:
            return False
        return life.used >= self._began and (not life.died or born <= life.ended)

    def _likely_holders(self, arrays: list[mx.array]) -> str:
        graphs = [ref() for ref in self._graphs]
        graphs += [array for array in arrays if probe.order(array) > self._began]
        pending = [array for array in graphs if array is not None and buffer_size(array) is None]
        names = [f"{name} ({PENDING})" for array in pending[:3] for name in why(array)[:1]]
        names += [f"{name} ({COMPILED})" for name in self._compiled]
        return ", ".join(names) or "a pending graph or a compiled function"


def _with_data(refs: list[weakref.ref[mx.array]]) -> list[mx.array]:
    arrays = [ref() for ref in refs]
    return [a for a in arrays if a is not None and is_live(a) and buffer_size(a)]
