"""Which arrays have a buffer, how large it is, and who shares it. Nothing is evaluated."""

from collections import defaultdict
from functools import partial
from itertools import compress
from typing import NamedTuple

import mlx.core as mx

from pyarray._model import loader
from pyarray._probe import probe

_size = mx.get_array_buffer_size
# Among more, halving is slow if sharers are far apart.
_MANY = 2000


class Buffers(NamedTuple):
    """The buffers of a list of arrays. Each field has one entry for each array."""

    sizes: list[int | None]
    """The size of each array's buffer, or None while the array is pending."""
    owners: list[int]
    """For each array, the index of the first array that is on the same buffer."""
    owned: list[int]
    """The size of each array's buffer, or 0 if an earlier array is on the same buffer."""


def buffers_of(arrays: list[mx.array]) -> Buffers:
    model = loader.load_for(len(arrays))
    sizes, owners = model.buffers(arrays) if model else _through_python(arrays)
    if owners == list(range(len(owners))):
        return Buffers(sizes, owners, [size or 0 for size in sizes])
    owned = [size if size and owners[i] == i else 0 for i, size in enumerate(sizes)]
    return Buffers(sizes, owners, owned)


def _through_python(arrays: list[mx.array]) -> tuple[list[int | None], list[int]]:
    # Aliases stay as they are while another thread updates or frees the originals.
    if probe.other_threads():
        arrays = probe.quietly(partial(list, map(mx.array.__copy__, arrays)))
    sizes: list[int | None] = []
    unread = iter(arrays)
    while len(sizes) < len(arrays):
        try:
            sizes.extend(map(_size, unread))
        except ValueError:
            sizes.append(None)
    owners = list(range(len(arrays)))
    if _size(list(compress(arrays, sizes))) == sum(filter(None, sizes)):
        return sizes, owners
    if model := loader.load_for(len(arrays), _MANY):
        return model.buffers(arrays)
    by_size = defaultdict(list)
    for i, size in enumerate(sizes):
        if size:
            by_size[size].append(i)
    for size, group in by_size.items():
        _Sharing(arrays, owners, size).distinct(group)
    for i, owner in enumerate(owners):
        owners[i] = owners[owner]
    return sizes, owners


class _Sharing(NamedTuple):
    """Finds which arrays share a buffer. MLX tells only how many buffers a list of arrays has."""

    arrays: list[mx.array]
    owners: list[int]
    size: int

    def count(self, group: list[int]) -> int:
        return _size(list(map(self.arrays.__getitem__, group))) // self.size

    def distinct(self, group: list[int]) -> list[int]:
        """Find which arrays of `group` share a buffer, and return one index for each buffer."""
        count = self.count(group)
        if count == len(group):
            return group
        if count == 1:
            for i in group:
                self.owners[i] = group[0]
            return group[:1]
        left, right = (self.distinct(half) for half in _halves(group))
        self.match(left, right, len(left) + len(right) - count)
        return left + [i for i in right if self.owners[i] == i]

    def match(self, left: list[int], right: list[int], pairs: int) -> None:
        """Find the arrays of `right` that share a buffer with one of `left`.

        `pairs` is how many do. No two arrays within one list share a buffer.
        """
        if not pairs:
            return
        if len(left) == len(right) == 1:
            self.owners[right[0]] = left[0]
            return
        if len(left) > len(right):
            first, second = ((half, right) for half in _halves(left))
        else:
            first, second = ((left, half) for half in _halves(right))
        both = first[0] + first[1]
        found = len(both) - self.count(both)
        self.match(*first, found)
        self.match(*second, pairs - found)


def _halves(group: list[int]) -> tuple[list[int], list[int]]:
    return group[: len(group) // 2], group[len(group) // 2 :]
