"""Memory at one moment, with a row for each holder and line: plain data that holds no array."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from pyarray._base.keyed import Record
from pyarray._base.markup import Html, tag
from pyarray._base.paths import Path, StepKind, Via, root, spelled
from pyarray._base.text import counted, format_bytes

from .storage import in_files

Key = tuple[Path, tuple[Via, ...]]
"""A holder's path, and the kind of each step."""

RANDOM_STATE = root("mx.random.state")
# A longer path is folded before it is stored.
MOST_STEPS = 100
NO_CACHE_LIMIT = 1 << 62
"""The value that stands for MLX's default limit on its buffer cache."""
CPU_CACHE_LIMIT = 32 << 20
"""MLX's default limit on its buffer cache where there is no GPU."""


@dataclass(slots=True)
class Memory(Record):
    """The totals of a sample. Reachable, garbage, unowned and in flight add up to active."""

    arrays: int
    reachable_bytes: int
    garbage_bytes: int
    unowned_bytes: int
    active_bytes: int
    cache_bytes: int
    peak_bytes: int
    process_bytes: int
    host_bytes: int
    in_flight_bytes: int = 0
    """What no array owns while work may be in flight. It is then not counted as unowned."""

    def with_work_in_flight(self, in_flight: bool) -> "Memory":
        moved = {"unowned_bytes": 0, "in_flight_bytes": self.ownerless_bytes}
        return replace(self, **moved) if in_flight else self

    @property
    def ownerless_bytes(self) -> int:
        """The memory that no array owns, whether or not work may be in flight."""
        return self.unowned_bytes + self.in_flight_bytes

    @property
    def pool_bytes(self) -> int:
        """Active memory plus the cache. Buffers move between them, so only the sum is steady."""
        return self.active_bytes + self.cache_bytes

    def _logged(self) -> dict[str, int]:
        """Return the totals as the log has them.

        It looks for no holders, so it cannot tell garbage.
        """
        counters = ("unowned", "active", "cache", "peak", "in_flight")
        held = {"arrays": self.arrays, "held_bytes": self.reachable_bytes + self.garbage_bytes}
        return held | {f"{name}_bytes": self[f"{name}_bytes"] for name in counters}


@dataclass
class Figures:
    """The totals as a line to show."""

    memory: Memory
    signed: bool = False

    def _sizes(self, *names: str) -> list[str]:
        return [format_bytes(self.memory[f"{name}_bytes"], self.signed) for name in names]

    def _parts(self) -> list[tuple[str, str]]:
        memory = self.memory
        parts = (
            ("reachable", "reachable", True),
            ("garbage", "garbage", memory.garbage_bytes),
            ("in_flight", "perhaps in flight", memory.in_flight_bytes),
            ("unowned", "owned by no array", memory.unowned_bytes or not memory.in_flight_bytes),
        )
        return [(*self._sizes(name), label) for name, label, is_shown in parts if is_shown]  # type: ignore[misc]

    def text(self) -> Iterator[str]:
        active, cache, process = self._sizes("active", "cache", "process")
        arrays = counted(self.memory.arrays, "array", self.signed)
        yield f"Active {active} in {arrays}: {', '.join(map(' '.join, self._parts()))}."
        yield f"Cache {cache}. Process {process}."

    def html(self) -> Html:
        active, cache, process = self._sizes("active", "cache", "process")
        arrays = counted(self.memory.arrays, "array", self.signed)
        parts = [(active, f"active in {arrays}"), *self._parts()]
        parts += [(cache, "cache"), (process, "process")]
        return tag("div.pa-figures", *(tag("span", tag("b", n), f" {text} ") for n, text in parts))


@dataclass(slots=True)
class Row:
    """The arrays of one dtype and line whose paths differ only in indices and keys.

    Each buffer is charged to one row. A field is None where it was not recorded.
    """

    path: Path = field(metadata=in_files("steps", as_text="path"))
    via: tuple[Via, ...]
    """For each step of the path, the kind of holder that the step leaves, where that matters."""
    fanout: tuple[int, ...]
    """For each step of the path, how many different indices or keys the arrays have there."""
    arrays: int = 0
    buffer_bytes: int = 0
    nbytes: int = 0
    elements: int = 0
    pending: int = 0
    pending_nodes: int | None = 0
    """The pending operations that earlier rows do not have. None if the graph could not be read."""
    opaque: int = 0
    """Results of `iter(array)` and `array.at`, which hold a buffer but no array."""
    site: str | None = None
    in_library: bool | None = None
    """Whether no line of the user's led to `site`."""
    lives: list[tuple[int, ...]] | None = None
    """For some of the arrays: the tick of birth, the rounds by then, the tick of last use."""
    seen: int | None = None
    """In a closing sample, the earlier tick that this row's figures are from."""
    stack: int | None = None
    """The number of the call that `site` stands for."""
    shares: list[tuple[int, ...]] | None = None
    """`buffer_bytes` by birth stack: pairs of a call's number and bytes."""
    unread: str | None = None
    """What to install, if no pending graph could be read."""
    dtype: str | None = None
    in_module: bool | None = None
    """Whether an `nn.Module` holds the arrays, though their path may not lead through it."""
    graph_bytes: int | None = None
    """The bytes of the inputs that only this row's pending graphs hold. None if not measured."""
    spare_bytes: int = 0
    """The part of `buffer_bytes` that the arrays do not use, as under a slice."""
    slices: int = 0
    """How many of the pending arrays would be views of part of a buffer."""
    in_constructor: bool | None = field(default=None, metadata=in_files("in_constructor"))
    """For the random state: whether the latest draw was made in an `__init__`, as a layer's is."""
    users_line: str | None = field(default=None, metadata=in_files("users_line"))
    """The line of the user's own code that led to `site`, if any did."""
    kept_weights: int | None = field(default=None, metadata=in_files("kept_weights"))
    """The part of `buffer_bytes` that is offloaded weights, or None if the row has no such."""

    @property
    def key(self) -> Key:
        return self.path, self.via

    @property
    def kept_bytes(self) -> int:
        return self.buffer_bytes + (self.graph_bytes or 0)

    @property
    def all_shares(self) -> list[tuple[int, ...]]:
        """The row's bytes by birth stack, including what its pending graphs hold."""
        return [*(self.shares or ()), (self.stack or 0, self.graph_bytes or 0)]

    @property
    def oldest(self) -> int:
        """The tick at which the row's oldest array was born, or 0."""
        return self.lives[0][0] if self.lives else 0

    @property
    def is_garbage(self) -> bool:
        return self.via[0] is Via.CYCLE

    @property
    def is_weights(self) -> bool:
        return bool(self.in_module) or Via.MODULE in self.via

    @property
    def is_nameless(self) -> bool:
        """Whether no variable leads to the row's arrays, though they are no garbage."""
        # Python calls lambdas and comprehensions `<lambda>` and `<listcomp>`.
        return self.path[0].kind is StepKind.UNNAMED or self.path[0].function.startswith("<")

    def __post_init__(self) -> None:
        if not 0 < len(self.path) == len(self.via) == len(self.fanout) < MOST_STEPS:
            raise ValueError("it is damaged: a group's path, via and fanout differ in length")
        if any(len(dates) != 3 for dates in self.lives or ()):
            raise ValueError("it is damaged: a life is not three numbers")
        check_shares(self.shares or [])


def check_shares(shares: list[tuple[int, ...]]) -> None:
    if any(len(share) != 2 for share in shares):
        raise ValueError("it is damaged: a stack's share is not two numbers")


def unread_notes(rows: list[Row]) -> list[str]:
    if problem := next((row.unread for row in rows if row.unread), None):
        return [f"Sizes of pending graphs are left out. {problem}"]
    if any(row.pending_nodes is None for row in rows):
        return [
            "Sizes of pending graphs are left out where another thread may be evaluating, and "
            "after one is seen to be huge."
        ]
    return []


@dataclass(slots=True)
class Compiled:
    """The live compiled functions that have one body."""

    holder: str = field(init=False)
    _path: Path = field(repr=False, compare=False, metadata=in_files("steps"))
    site: str
    """Where the body is defined."""
    traces: int
    operations: int | None = None
    """The operations in all of their traces."""
    call: str | None = None
    """The line that caused the latest trace."""
    in_library: bool | None = None
    stack: int | None = None
    captures: bool | None = None
    """Whether a trace has read an array from outside its arguments."""

    def __post_init__(self) -> None:
        self.holder = spelled(self._path)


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
    STEP = enum.auto()
    """The program was between two steps that the user named."""
    EVALUATION = enum.auto()
    BIRTHS = enum.auto()
    """Many arrays were made, and none was evaluated."""
    MEMORY = enum.auto()
    """Memory rose so fast that the process may be killed. This depends on timing."""
    UNLOAD = enum.auto()
    """The program collected garbage, or cleared MLX's cache."""
    CLOSING = enum.auto()
    """The program as it was at its last evaluation."""
    END = enum.auto()
    CLOCK = enum.auto()
    """A recording of version 1 took its samples at fixed times."""


@dataclass(slots=True)
class Sample:
    """The memory of a program at one moment."""

    totals: Memory
    rows: list[Row] = field(metadata={"key": "groups"})
    compiled: list[Compiled] = field(default_factory=list)
    seconds: float = 0.0
    """The program's own time since recording began. No verdict depends on it."""
    step: int = 0
    """How many marks came before this sample."""
    occasion: str = ""
    ticks: int = 0
    """The probe's clock, which counts births and evaluations."""
    evaluations: int = 0
    """How many evaluations there have been since recording began."""
    in_flight: bool = False
    """Whether the totals may include the temporaries of an `async_eval`."""
    requests: list[Request] = field(default_factory=list)
    lost_captures: int = 0
    """How many arrays have died that a compiled function read from outside its arguments."""
    cache_limit: int | None = NO_CACHE_LIMIT
    """The limit that the program gave MLX's buffer cache. None if it may have set one unseen."""
    _rounds: int = 0
    """The rounds of work since recording began. Only the recorder needs them."""

    @property
    def unexplained_bytes(self) -> int:
        """The active memory that is charged to no row."""
        in_graphs = sum(row.graph_bytes or 0 for row in self.rows)
        return max(0, self.totals.ownerless_bytes - in_graphs)
