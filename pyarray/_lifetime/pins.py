"""Counted pins on arrays and on their holders."""

from collections import Counter
from collections.abc import Callable, Container
from contextlib import ContextDecorator
from functools import partial
from types import MethodType

import mlx.core as mx

from pyarray._arrays import registry
from pyarray._arrays.freed import describe
from pyarray._arrays.registry import Pin, pins
from pyarray._base.errors import BadValueError, PinError
from pyarray._base.interrupt_safe import InterruptSafeContext
from pyarray._base.weak import is_weak
from pyarray._cpython.frames import call_site
from pyarray._cpython.locking import lock
from pyarray._holders.arguments import holders_only
from pyarray._holders.pathfinder import type_name
from pyarray._probe import probe
from pyarray._probe.probe import is_array


def pin(*objs: object) -> None:
    """Protect arrays, and whatever the holders among `objs` hold, until `unpin`."""
    # A holder made for the call, as in `pin(Output(x))`, would be gone before it protected `x`.
    temporaries = {id(objs[i]) for i in range(len(objs)) if probe.is_temporary(objs, i)}
    _change(_subjects(objs, "pin"), 1, keep_alive=temporaries)


def unpin(*objs: object) -> None:
    """Undo one `pin` of each object. If one has too few pins, no count changes."""
    _change(_subjects(objs, "unpin"), -1)


def _subjects(objs: tuple[object, ...], verb: str) -> list[object]:
    """Return the objects to pin.

    A bound method stands for its instance, since it is new each time.
    """
    return [
        obj.__self__
        if type(obj) is MethodType and not issubclass(type(obj.__self__), type)
        else obj
        for obj in holders_only(objs, verb)
    ]


def _change(
    objs: list[object], step: int, *also: Callable[[], object], keep_alive: Container[int] = ()
) -> None:
    """Change every pin count or none, together with a call of each C function in `also`."""
    site, wanted = call_site(), Counter(map(id, objs))
    changes = []
    with lock:
        for obj in objs:
            kept = obj if id(obj) in keep_alive and not is_array(obj) else None
            before = pins.get(obj) or Pin(0, site, kept)
            if (times := before.times + step * wanted[id(obj)]) < 0:
                what = describe(obj) if is_array(obj) else f"this {type_name(obj)}"  # type: ignore[arg-type]
                raise PinError(
                    f"Cannot unpin {what}: it has {before.times} pins, not {wanted[id(obj)]}. "
                    "No count changed.\nA pin belongs to the object, not the variable: `w = w * 2` "
                    "and `model.parameters()` make new ones. Pin the holder, such as the model."
                )
            changes.append(pins.change(obj, before._replace(times=times) if times else None))
        probe.call_together(*changes, *also)


class _Pinned(InterruptSafeContext, ContextDecorator):
    def __init__(self, objs: list[object]) -> None:
        self._objs = objs

    def _recreate_cm(self) -> "_Pinned":
        return _Pinned(self._objs)

    def __enter__(self) -> None:
        if self._is_open:
            raise BadValueError("This block is already open. Call pinned() again for another.")
        _change(self._objs, 1, partial(setattr, self, "_is_open", True))

    def _finish(self) -> None:
        try:
            self._close()
        except PinError:  # They were unpinned inside the block.
            self._is_open = False
            raise

    def _close(self) -> None:
        if self._is_open:
            _change(self._objs, -1, partial(setattr, self, "_is_open", False))


def pinned(*objs: object) -> _Pinned:
    """Pin the objects for the length of a `with` block."""
    return _Pinned(_subjects(objs, "pin"))


def counts() -> dict[int, int]:
    return {id(obj): found.times for obj, found in pins.items()}


def roots() -> list[object]:
    return [obj for obj, _ in pins.items()]


def _label(holder: object, found: Pin) -> str:
    return registry.tracked_holders.get(holder) or f"{type_name(holder)} pinned at {found.site}"


def holders_by_array() -> dict[int, list[str]]:
    """The names of the pinned holders of each array that has any, by its id."""
    labels: dict[int, list[str]] = {}
    for holder, found in pins.items():
        if not is_array(holder):
            label = _label(holder, found)
            for array in probe.arrays_under([holder]):
                labels.setdefault(id(array), []).append(label)
    return labels


def kept_alive() -> list[tuple[str, object]]:
    """The pinned holders that their pin keeps alive: temporaries, and the likes of lists."""
    return [
        (_label(obj, found), obj)
        for obj, found in pins.items()
        if found.kept is not None or not is_weak(obj)
    ]


def refuse_pinned(arrays: list[mx.array]) -> None:
    loose = set(map(id, probe.not_under(arrays, roots())))
    for array in arrays:
        if id(array) not in loose:
            labels = holders_by_array().get(id(array))
            how = f"through {', '.join(labels)}" if labels else "itself"
            raise PinError(
                f"Cannot free {describe(array)}: it is pinned {how}. Unpin that first. "
                "Nothing was freed."
            )
