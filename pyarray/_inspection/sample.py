"""Memory at one moment, grouped by holder: plain data that holds no array."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from .census import Record

MAX_GROUPS = 1000


@dataclass(slots=True)
class Memory(Record):
    """Reachable, garbage and unowned add up to active."""

    arrays: int
    reachable_bytes: int
    garbage_bytes: int
    unowned_bytes: int
    active_bytes: int
    cache_bytes: int
    peak_bytes: int
    process_bytes: int
    host_bytes: int


@dataclass(slots=True)
class Group:
    """The arrays whose paths differ only in indices and keys."""

    path: tuple[str, ...]
    via: tuple[str, ...]
    """For each step, the kind of holder that it leaves, if it is one that people overlook."""
    fanout: tuple[int, ...]
    """For each step, how many different ones the arrays take."""
    arrays: int = 0
    buffer_bytes: int = 0
    nbytes: int = 0
    elements: int = 0
    pending: int = 0
    pending_nodes: int | None = 0
    """None where the graph could not be read."""
    opaque: int = 0
    """Results of `iter(array)` and `array.at`, which hold a buffer but no array."""
    site: str | None = None

    def __post_init__(self) -> None:
        if not 0 < len(self.path) == len(self.via) == len(self.fanout) < 100:
            raise ValueError("it is damaged: a group's path, via and fanout differ in length")


@dataclass(slots=True)
class Compiled:
    """A compiled function, and how often it was seen to be traced."""

    holder: str
    site: str
    traces: int


@dataclass(slots=True)
class Sample:
    totals: Memory
    groups: list[Group]
    compiled: list[Compiled] = field(default_factory=list)
    seconds: float = 0.0
    """The program's own time since recording began."""
    step: int = 0
    """How many marks came before."""
    worked: bool = True
    """Whether the program used MLX since the sample before."""
    released: bool = False
    """Whether it has given memory back since it last did."""


@dataclass(slots=True)
class Holder(Record):
    holder: str
    arrays: int
    bytes: int


def common_path(paths: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    shared = []
    for steps in zip(*paths, strict=False):
        if len(set(steps)) > 1:
            break
        shared.append(steps[0])
    return tuple(shared)


def by_holder(groups: Iterable[Group]) -> list[Holder]:
    """Groups joined under their first container, such as `model.layers[*]`, largest first."""
    joined = defaultdict(list)
    for group in groups:
        joined[container(group)].append(group)
    holders = [
        Holder(
            "".join(common_path(group.path for group in members)),
            sum(group.arrays for group in members),
            sum(group.buffer_bytes for group in members),
        )
        for members in joined.values()
    ]
    return sorted(holders, key=lambda holder: (-abs(holder.bytes), -abs(holder.arrays)))


def container(group: Group) -> tuple[str, ...]:
    stars = [
        i for i, step in enumerate(group.path, 1) if "*" in step and not step.startswith("thread")
    ]
    return group.path[: min(stars, default=None)]
