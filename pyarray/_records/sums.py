"""A sample's rows, summed under the names that people use."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from pyarray._base.display import Amount, Line
from pyarray._base.keyed import Record
from pyarray._base.paths import Path, Step, StepKind, Via, spelled
from pyarray._base.text import counted, format_bytes

from .sample import Row
from .storage import in_files

T = TypeVar("T")
K = TypeVar("K")


@dataclass(slots=True)
class Holder(Record):
    holder: str = field(init=False)
    _path: Path = field(repr=False, compare=False, metadata=in_files("steps"))
    arrays: int
    bytes: int

    def __post_init__(self) -> None:
        self.holder = spelled(self._path)


@dataclass(slots=True)
class HolderAtSite(Holder):
    site: str | None


@dataclass(slots=True)
class Idle(HolderAtSite):
    """A holder whose arrays were never used again."""

    fix: str


def common_path(rows: Iterable[Row]) -> Path:
    shared = []
    for steps in zip(*(row.path for row in rows), strict=False):
        if len(set(steps)) > 1:
            break
        shared.append(steps[0])
    return tuple(shared)


def container(row: Row) -> Path:
    """Return the row's path up to its first `[*]`, as in `model.layers[*]`.

    `thread *` is no such.
    """
    stars = (i + 1 for i, step in enumerate(row.path) if i and step.stands_for_many)
    return row.path[: next(stars, None)]


def tree(row: Row) -> Path:
    """Return the row's path up to the outermost list, tuple, dict or module around it."""
    end = len(row.path)
    while end > 1 and (
        row.via[end - 1] in (Via.DICT, Via.MODULE)
        or (row.via[end - 1] is Via.PLAIN and _starts_with_an_item(row.path[end - 1]))
    ):
        end -= 1
    return row.path[:end]


def _starts_with_an_item(step: Step) -> bool:
    return (step.unit[0] if step.unit else step).kind is StepKind.ITEM


def whole(row: Row) -> Path:
    return row.path[: row.via.index(Via.MODULE) or 1] if Via.MODULE in row.via else tree(row)


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def by_container(rows: Iterable[Row]) -> list[HolderAtSite]:
    """Return the rows' own buffers summed by container, largest first."""
    holders = [
        HolderAtSite(
            common_path(members),
            sum(row.arrays for row in members),
            sum(row.buffer_bytes for row in members),
            max(members, key=lambda row: row.buffer_bytes).site,
        )
        for members in grouped(rows, container).values()
    ]
    return sorted(holders, key=lambda holder: (-abs(holder.bytes), -abs(holder.arrays)))


def holders(rows: Iterable[Row]) -> list[Holder]:
    return [Holder(held._path, held.arrays, held.bytes) for held in by_container(rows)]


def holders_with_graphs(rows: Iterable[Row]) -> list[Holder]:
    """Return the rows summed by holder, with the buffers that only their pending graphs keep."""
    return holders(replace(row, buffer_bytes=row.kept_bytes) for row in rows)


class HolderGroup(NamedTuple):
    """Rows under what a person would name as one thing: a model, an optimizer, a list."""

    path: Path
    rows: list[Row]

    @property
    def bytes(self) -> int:
        return sum(row.kept_bytes for row in self.rows)

    def held(self) -> HolderAtSite:
        site = max(self.rows, key=lambda row: row.kept_bytes).site
        return HolderAtSite(self.path, sum(row.arrays for row in self.rows), self.bytes, site)


def by_group(rows: Iterable[Row], beside: Iterable[Row] = ()) -> list[HolderGroup]:
    """Return the rows in groups, largest first.

    Where it can be, a group is small enough to have none of the rows in `beside`.
    """
    taken = {row.path[:end] for row in beside for end in range(1, len(row.path) + 1)}

    def key(row: Row) -> Path:
        start = min(len(whole(row)), len(container(row)))
        free = (end for end in range(start, len(row.path) + 1) if row.path[:end] not in taken)
        return row.path[: next(free, start)]

    groups = []
    for least, members in grouped(rows, key).items():
        path, first = common_path(members), members[0]
        if Via.MODULE in first.via and sum(row.arrays for row in members) > 1:
            path = path[: max(len(least), len(whole(first)))]
        if len(path) > 1 and _is_private(path[-1]) and path[:-1] not in taken:
            path = path[:-1]
        groups.append(HolderGroup(path, members))
    return sorted(groups, key=lambda group: -group.bytes)


def _is_private(step: Step) -> bool:
    return step.kind is StepKind.ATTRIBUTE and step.name.startswith("_")


def holder_lines(
    rows: Sequence[Holder], most: int | None, *, signed: bool = False, counts: bool = True
) -> list[Line]:
    largest = max((abs(row.bytes) for row in rows), default=0) or 1
    lines: list[Line] = []
    for row in rows[:most]:
        site = f"(made at {row.site})" if isinstance(row, HolderAtSite) and row.site else ""
        count = counted(row.arrays, "array", signed) if counts else ""
        lines.append(
            Amount(format_bytes(row.bytes, signed), row.bytes / largest, row.holder, site, count)
        )
    if rest := rows[len(lines) :]:
        total, others = sum(row.bytes for row in rest), counted(len(rest), "other holder")
        lines.append(Amount(format_bytes(total, signed), total / largest, f"in {others}"))
    return lines
