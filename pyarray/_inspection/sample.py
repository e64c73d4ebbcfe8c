"""Memory at one moment, grouped by holder: plain data that holds no array."""

import enum
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from .census import Record

MAX_GROUPS = 1000

Key = tuple[tuple[str, ...], tuple[str, ...]]


@dataclass(slots=True)
class Memory(Record):
    """Reachable, garbage, unowned and in flight add up to active."""

    arrays: int
    reachable_bytes: int
    garbage_bytes: int
    unowned_bytes: int
    active_bytes: int
    cache_bytes: int
    peak_bytes: int
    process_bytes: int
    host_bytes: int
    in_flight_bytes: int = field(default=0, metadata={"if_missing": 0})
    """What no array owns while work may be in flight. It is then not counted as unowned."""

    def with_work_in_flight(self) -> "Memory":
        return replace(self, unowned_bytes=0, in_flight_bytes=self.unowned_bytes)

    @property
    def ownerless_bytes(self) -> int:
        """What no array owns, whether or not work may be in flight."""
        return self.unowned_bytes + self.in_flight_bytes

    @property
    def pool_bytes(self) -> int:
        """A buffer moves between the two, so only their sum is steady in the middle of a step."""
        return self.active_bytes + self.cache_bytes


@dataclass(slots=True)
class Group:
    """The arrays whose paths differ only in indices and keys."""

    path: tuple[str, ...]
    via: tuple[str, ...]
    """For each step, the kind of holder that it leaves, where that matters."""
    fanout: tuple[int, ...]
    """For each step, how many different ones the arrays take."""
    arrays: int = 0
    buffer_bytes: int = 0
    nbytes: int = 0
    elements: int = 0
    pending: int = 0
    pending_nodes: int | None = 0
    """Not counting those of earlier groups. None where the graph could not be read."""
    opaque: int = 0
    """Results of `iter(array)` and `array.at`, which hold a buffer but no array."""
    site: str | None = None
    in_library: bool | None = None
    """Whether no line of the user's led to `site`."""
    lives: list[tuple[int, ...]] | None = None
    """For some of the arrays: the tick of birth, the evaluations by then, the tick of last use."""
    seen: int | None = None
    """In a closing sample, the earlier tick that these figures are from."""
    stack: int | None = None
    """The number of the call that `site` stands for."""
    shares: list[tuple[int, ...]] | None = None
    """`buffer_bytes` by birth stack: pairs of a call's number and bytes."""
    unread: str | None = None
    """Why its graph was not read, if no graph could be: what to install."""

    @property
    def key(self) -> Key:
        return self.path, self.via

    @property
    def oldest(self) -> int:
        """The tick of its first birth, or 0."""
        return self.lives[0][0] if self.lives else 0

    @property
    def is_nameless(self) -> bool:
        """Whether no variable leads to it, though it is no garbage."""
        return self.path[0].startswith("<") and self.via[0] != "cycle"

    def __post_init__(self) -> None:
        if not 0 < len(self.path) == len(self.via) == len(self.fanout) < 100:
            raise ValueError("it is damaged: a group's path, via and fanout differ in length")
        if any(len(dates) != 3 for dates in self.lives or ()):
            raise ValueError("it is damaged: a life is not three numbers")
        check_shares(self.shares or [])


def check_shares(shares: list[tuple[int, ...]]) -> None:
    if any(len(share) != 2 for share in shares):
        raise ValueError("it is damaged: a stack's share is not two numbers")


@dataclass(slots=True)
class Compiled:
    """The live compiled functions that have one body."""

    holder: str
    site: str
    """Where the body is defined."""
    traces: int
    operations: int | None = None
    """In all those traces."""
    call: str | None = None
    """Where the latest was asked for."""
    in_library: bool | None = None
    stack: int | None = None


@dataclass(slots=True)
class Request:
    """The largest array that a line made since the sample before."""

    site: str
    bytes: int
    in_library: bool
    stack: int | None = None


class Occasion(enum.StrEnum):
    """Why a recording took a sample."""

    START = enum.auto()
    EVALUATION = enum.auto()
    BIRTHS = enum.auto()
    """Many arrays were made, and none was evaluated."""
    MEMORY = enum.auto()
    """It rose so fast that the process may be killed. This depends on timing."""
    CLOSING = enum.auto()
    """The program as it was at its last evaluation."""
    END = enum.auto()


@dataclass(slots=True)
class Sample:
    """The fields that may be None are missing from a recording of version 1."""

    totals: Memory
    groups: list[Group]
    compiled: list[Compiled] = field(default_factory=list)
    seconds: float = 0.0
    """The program's own time since recording began. No verdict depends on it."""
    step: int = 0
    """How many marks came before."""
    occasion: str | None = None
    ticks: int | None = None
    """The probe's clock, which counts births and evaluations."""
    evaluations: int | None = None
    """Since recording began."""
    in_flight: bool | None = None
    """Whether the totals may include the temporaries of an `async_eval`."""
    requests: list[Request] | None = None
    lost_captures: int | None = None
    """How many arrays have died that a compiled function read from outside its arguments."""


@dataclass(slots=True)
class Holder(Record):
    holder: str
    arrays: int
    bytes: int


@dataclass(slots=True)
class Held(Holder):
    site: str | None


def common_path(paths: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    shared = []
    for steps in zip(*paths, strict=False):
        if len(set(steps)) > 1:
            break
        shared.append(steps[0])
    return tuple(shared)


def by_holder(groups: Iterable[Group]) -> list[Holder]:
    """Groups joined under their first container, such as `model.layers[*]`, largest first."""
    return [Holder(held.holder, held.arrays, held.bytes) for held in by_holder_with_sites(groups)]


def by_holder_with_sites(groups: Iterable[Group]) -> list[Held]:
    joined = defaultdict(list)
    for group in groups:
        joined[container(group)].append(group)
    holders = [
        Held(
            "".join(common_path(group.path for group in members)),
            sum(group.arrays for group in members),
            sum(group.buffer_bytes for group in members),
            max(members, key=lambda group: group.buffer_bytes).site,
        )
        for members in joined.values()
    ]
    return sorted(holders, key=lambda holder: (-abs(holder.bytes), -abs(holder.arrays)))


def container(group: Group) -> tuple[str, ...]:
    stars = [
        i for i, step in enumerate(group.path, 1) if "*" in step and not step.startswith("thread")
    ]
    return group.path[: min(stars, default=None)]
