"""Adopting existing arrays in place, and naming them by path."""

from collections.abc import Iterator
from typing import TypeVar

import mlx.core as mx

from pyarray._base.paths import dotted
from pyarray._base.weak import is_weak
from pyarray._holders.arguments import holders_only
from pyarray._holders.pathfinder import Paths
from pyarray._holders.walk import Walk
from pyarray._probe import probe
from pyarray._probe.probe import is_array

from . import registry

T = TypeVar("T")


def track(obj: T, name: str | None = None) -> T:
    """Turn the arrays under `obj` into `Array`s, named by their path from `name`. Returns `obj`."""
    registry.check_name(name)
    for root in holders_only([obj], "track"):
        for array, path in _named_arrays(root, name):
            probe.adopt(array, False)
            if name or not registry.names.get(array):
                registry.set_name(array, path or None)
        if not is_array(root) and is_weak(root):
            registry.tracked_holders.set(root, name or registry.tracked_holders.get(root) or "")
    return obj


def refresh() -> None:
    """Name and track what the tracked holders hold now."""
    for holder, name in registry.tracked_holders.items():
        for array, path in _named_arrays(holder, name, only_new=True):
            registry.set_name(array, path or None)
            probe.adopt_unowned(array)


def _named_arrays(
    root: object, name: str | None, *, only_new: bool = False
) -> Iterator[tuple[mx.array, str]]:
    walk = Walk()
    paths = Paths(walk)
    paths.name_root(root, name)
    for obj in walk.visit([root]):
        if is_array(obj) and not (only_new and registry.names.get(obj)):
            yield obj, dotted(paths.to(obj))
