"""The plain arrays that a sweep leaves, and whose they may be."""

from collections import Counter
from typing import NamedTuple

import mlx.core as mx

from pyarray._arrays.array import Array
from pyarray._arrays.graph import buffer_size
from pyarray._arrays.live import everything
from pyarray._base.paths import Path, Via, spelled
from pyarray._base.text import ONLY_SCALARS, format_bytes
from pyarray._cpython import collector
from pyarray._cpython.locking import lock
from pyarray._holders.namer import paths_to
from pyarray._probe import probe

from . import pins

_MOST_NAMES = 3


class Leftovers(NamedTuple):
    bytes: int
    """The active memory that no tracked, pinned or kept array accounts for."""
    kept: frozenset[int]
    """The ids of the arrays that the sweep was told to keep."""

    def hint(self) -> str:
        """Return what to do about them. This searches the heap for their holders."""
        with lock, collector.paused():
            sizes = self._by_holder()
        names = [name for name, size in sizes.most_common() if size >= ONLY_SCALARS]
        whose = ", ".join(names[:_MOST_NAMES]) + (" and others" if names[_MOST_NAMES:] else "")
        return (
            f"left: {format_bytes(self.bytes)} in plain MLX arrays or pending graphs"
            f"{f', held by {whose}' if whose else ''}. To free plain arrays, pin what must "
            "survive, such as an optimizer or a cache, and pass include_untracked=True"
        )

    def _by_holder(self) -> Counter[str]:
        plain = [a for a in everything() if not (isinstance(a, Array) or id(a) in self.kept)]
        plain = probe.not_under(plain, pins.roots())
        paths, sizes = paths_to(set(map(id, plain))), Counter[str]()
        for array in plain:
            if path := paths.get(id(array)):
                sizes[spelled(_worth_pinning(path))] += array.nbytes
        return sizes


def _worth_pinning(path: Path) -> Path:
    """Return the start of an array's path, up to the object that a user would pin."""
    for end, step in enumerate(path[1:], 1):
        if step.is_one_of_many or step.via in (Via.MODULE, Via.DICT) or step.name.startswith("_"):
            return path[:end]
    return path


def leftovers(kept: list[object]) -> Leftovers | None:
    """Return how much a sweep has left in plain arrays, with no search for those."""
    if (active := mx.get_active_memory()) < ONLY_SCALARS:
        return None
    with lock:
        known = probe.arrays_under([*pins.roots(), *kept])
        known += [array for array in probe.recorded() if isinstance(array, Array) and array.valid]
        left = active - mx.get_array_buffer_size([array for array in known if buffer_size(array)])
        if left < ONLY_SCALARS:
            return None
        return Leftovers(left, frozenset(map(id, probe.arrays_under(kept))))
