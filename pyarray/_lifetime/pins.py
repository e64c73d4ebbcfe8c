"""Counted pins on arrays and on their holders."""

from collections import Counter
from collections.abc import Iterable
from contextlib import ContextDecorator
from types import ModuleType
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from pyarray._arrays import registry
from pyarray._arrays.freed import describe
from pyarray._base.blocks import Block
from pyarray._base.errors import BadTypeError, BadValueError, PinError
from pyarray._base.weak import Table, is_weak
from pyarray._cpython.frames import call_site, uninterrupted
from pyarray._cpython.locking import lock
from pyarray._holders.paths import type_name
from pyarray._holders.walk import arrays_under, is_array, is_globals


class _Pin(NamedTuple):
    times: int
    site: str


_pins: Table[_Pin] = Table()


def holders_only(objs: Iterable[object], verb: str) -> list[object]:
    """The objects without any None. Refuses those through which no array is ever reached."""
    found = [obj for obj in objs if obj is not None]
    for obj in found:
        hopeless = (str, bytes, int, float, complex, np.generic, type, ModuleType)
        if issubclass(type(obj), hopeless) or is_globals(obj):
            kind = "module's globals" if is_globals(obj) else type_name(obj)
            raise BadTypeError(
                f"Cannot {verb} a {kind}: no array is reached through it. Pass an MLX array, or "
                "what holds one, such as a model, a list or a dict."
            )
    return found


def pin(*objs: object) -> None:
    """Protect arrays, and whatever the holders among `objs` hold, until `unpin`."""
    _change(holders_only(objs, "pin"), 1)


def unpin(*objs: object) -> None:
    """Undo one `pin` of each object. If one has too few pins, no count changes."""
    _change(holders_only(objs, "unpin"), -1)


def _change(objs: list[object], step: int, *also: Iterable[object]) -> None:
    """Change every count or none, together with the lazy steps in `also`."""
    site, wanted = call_site(), Counter(map(id, objs))
    changed: list[tuple[object, _Pin | None]] = []
    with lock:
        for obj in objs:
            before = _pins.get(obj) or _Pin(0, site)
            if (times := before.times + step * wanted[id(obj)]) < 0:
                what = describe(obj) if is_array(obj) else f"this {type_name(obj)}"  # type: ignore[arg-type]
                raise PinError(
                    f"Cannot unpin {what}: it has {before.times} pins, not {wanted[id(obj)]}. "
                    "No count changed.\nA pin belongs to the object, not the variable: `w = w * 2` "
                    "and `model.parameters()` make new ones. Pin the holder, such as the model."
                )
            changed.append((obj, _Pin(times, before.site) if times else None))
        uninterrupted(_pins.changes(changed), *also)


class _Pinned(Block, ContextDecorator):
    def __init__(self, objs: list[object]) -> None:
        self._objs = objs

    def _recreate_cm(self) -> "_Pinned":
        return _Pinned(self._objs)

    def __enter__(self) -> None:
        if self._is_open:
            raise BadValueError("This block is already open. Call pinned() again for another.")
        _change(self._objs, 1, map(setattr, [self], ["_is_open"], [True]))

    def _finish(self) -> None:
        try:
            self._close()
        except PinError:  # They were unpinned inside the block.
            self._is_open = False
            raise

    def _close(self) -> None:
        if self._is_open:
            _change(self._objs, -1, map(setattr, [self], ["_is_open"], [False]))


def pinned(*objs: object) -> _Pinned:
    """Pin the objects for the length of a `with` block."""
    return _Pinned(holders_only(objs, "pin"))


def count(obj: object) -> int:
    found = _pins.get(obj)
    return found.times if found else 0


def counts() -> dict[int, int]:
    return {id(obj): found.times for obj, found in _pins.items()}


def roots() -> list[object]:
    return [obj for obj, _ in _pins.items()]


def _label(holder: object, found: _Pin) -> str:
    return registry.tracked_holders.get(holder) or f"{type_name(holder)} pinned at {found.site}"


def holders_by_array() -> dict[int, list[str]]:
    """The names of the pinned holders of each array that has any, by its id."""
    labels: dict[int, list[str]] = {}
    for holder, found in _pins.items():
        if not is_array(holder):
            label = _label(holder, found)
            for array in arrays_under([holder]):
                labels.setdefault(id(array), []).append(label)
    return labels


def kept_alive() -> list[tuple[str, object]]:
    """The pinned holders that their pin keeps alive, since they allow no weak reference."""
    return [(_label(obj, found), obj) for obj, found in _pins.items() if not is_weak(obj)]


def refuse_pinned(arrays: list[mx.array]) -> None:
    holders = holders_by_array()
    for array in arrays:
        if count(array) or id(array) in holders:
            how = f"through {', '.join(holders[id(array)])}" if id(array) in holders else "itself"
            raise PinError(
                f"Cannot free {describe(array)}: it is pinned {how}. Unpin that first. "
                "Nothing was freed."
            )
