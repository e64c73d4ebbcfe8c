"""What the compiled model offers. `module.cpp` has the same names."""

from typing import Any, Literal, NewType, Protocol, TypedDict, Unpack

import mlx.core as mx

Graph = NewType("Graph", object)
"""A copy of a pending graph. It refers to no array."""


Steps = NewType("Steps", object)


class Plan(TypedDict):
    """What to cut, an order for the operations, which of them to repeat, and where to wait."""

    steps: Steps
    rise: int
    padded_rise: int
    """The same if buffers come from MLX's cache, where they can be a little too large."""
    arithmetic: float
    """The graph's own, in multiply-adds."""
    extra_arithmetic: float
    """Below zero if a slice has saved work."""
    is_cut: bool
    finest_piece: int
    """If it is cut, the least size of piece that the search may aim at. Otherwise 0."""
    plain_rise: int
    """With no plan."""


class Outline(TypedDict):
    """A pending graph in a compact form that is quick to make. It refers to no array."""

    lists: object
    nodes: int
    pending_bytes: int
    """The sum of the bytes of every operation's results."""
    form: int
    """A hash that is the same for graphs that differ only in the lengths of their axes."""
    bound: int | None
    """No replay rises further than this. None if an operation has no quick bound."""


Progress = NewType("Progress", object)
"""The stages of a plan that have yet to run. It keeps no array alive."""


class Size(TypedDict):
    operations: int
    """Those that are pending."""
    inputs: int
    """The arrays that those need, and that need nothing."""
    bytes: int
    """The buffers of those that nothing but these graphs holds."""
    slices: int
    """How many of the results would be views of part of a buffer."""


Lag = Literal["none", "usual", "longest", "late"]
"""How far MLX gets ahead of its work: not at all, as far as it may, or that far with the worst of
luck in where earlier work has left its tasks. With "late", a GPU's finished task also keeps its
inputs until the next one has been handed out."""


class Pace(TypedDict, total=False):
    headroom: int
    """MLX waits for its work once memory has risen by this much. 0 by default."""
    lag: Lag


class Largest(TypedDict):
    """The largest buffer that some operations make."""

    bytes: int
    operation: str
    shape: list[int]
    dtype: str
    is_workspace: bool


Kind = tuple[int, int, int]
"""Of an operation: a number for its class, how many axes its result has, and the last's length."""


class Stage(TypedDict):
    highs: list[tuple[Kind, int]]
    """For each kind, the highest rise that one of its operations reaches."""
    largest: Largest | None


class Model(Protocol):
    """Reading a graph that another thread is evaluating crashes. See `_arrays/graph.py`."""

    def outline(self, roots: list[mx.array]) -> Outline | None:
        """None if nothing is pending."""

    def tidy_origins(self) -> None:
        """Forget where evaluated nodes were made, at the next birth. `outline` calls that off."""

    def expand(self, outline: Outline) -> Graph: ...

    def covers(self, outline: Outline, other: Outline) -> bool:
        """For two of one form: whether `other` is nowhere larger, and has nothing more held."""

    def read(
        self,
        roots: list[mx.array],
        *,
        resident: list[mx.array] = ...,
        stages: list[list[mx.array]] = ...,
        on_default_streams: bool = False,
    ) -> Graph | None:
        """None if nothing is pending.

        The `stages` are evaluated first, in turn. Their arrays count as let go of after that.
        With `on_default_streams`, BlockingIOError if any of it is on another than this thread's.
        """

    def settings_of(self, array: mx.array, primitive: str) -> list[int] | None:
        """What `settings.h` reads of the nearest such operation in a small graph, if it has one."""

    def drop_rules(self, primitive: str) -> None:
        """Treat this class as having no rule. Call it before any graph is read."""

    def bound_on_gpu(self, outline: Outline) -> int | None:
        """Its bound if its operations were on a GPU, to test that against the GPU's rules."""

    def on_gpu(self, graph: Graph, architecture: str) -> Graph:
        """The same operations on a GPU such as `applegpu_g13g` or `sm_90`, to test its rules."""

    def cut_root(self, graph: Graph, box: list[tuple[int, int]]) -> list[tuple[int, int]] | None:
        """The box of the root's first input that a piece for `box` reads, to test its cut."""

    def sizes(
        self,
        groups: list[list[mx.array]],
        *,
        on_streams_of: list[mx.array] = ...,
        evaluated: Graph | None = None,
    ) -> list[Size | None]:
        """What each group's graph adds to those before it.

        None for one that has work on a stream where none of `on_streams_of` is. The bytes
        leave out the inputs that the `evaluated` graph has just made.
        """

    def rise(self, graph: Graph, **pace: Unpack[Pace]) -> int: ...

    def padded_rise(self, graph: Graph, **pace: Unpack[Pace]) -> int:
        """The same if buffers come from MLX's cache, where they can be a little too large."""

    def highest_rise(self, graph: Graph) -> int:
        """With the worst of luck in MLX's timing, and in the buffers that its cache hands out."""

    def unknown(self, graph: Graph) -> list[str]:
        """The classes of its operations that have no rule."""

    def has_rules(self, primitive: str) -> dict[Literal["cpu", "gpu", "settings"], bool]: ...

    def stages(self, graph: Graph) -> list[Stage]:
        """Each with the longest lag, and no limit on memory."""

    def count_nodes(self, graph: Graph) -> int: ...

    def can_plan(self, graph: Graph) -> bool:
        """Not in a transformation, nor if it communicates on several streams."""

    def plan(
        self,
        graph: Graph,
        *,
        room: int = 0,
        chunk: bool = False,
        for_report: bool = False,
        pieces_of: int = 0,
    ) -> Plan:
        """The one of least arithmetic that fits the room, or else the lowest.

        With `chunk` it cuts, if nothing else fits. `for_report` takes less memory, and stops at
        fewer pieces. `pieces_of` is to test the rules of cuts: it cuts all that is above so many
        bytes, whatever that costs.
        """

    def savings(self, graph: Graph, steps: Steps) -> list[dict[str, Any]]:
        """For each region that the plan cuts, its largest buffer, with `axes` and `pieces`."""

    def planned(self, graph: Graph, steps: Steps) -> Graph:
        """The graph as the plan would rewire it. A replay of that follows the plan."""

    def begin_plan(
        self, graph: Graph, steps: Steps, roots: list[mx.array], unfinished: list[Progress]
    ) -> Progress:
        """Rewire MLX's own graph. There are no stages if that has changed since it was read.

        The result is also appended to `unfinished`, before any interrupt can come.
        """

    def rise_ahead(self, progress: Progress) -> int | None:
        """The most that the remaining stages add to active memory, or None if none remain."""

    def evaluate_stage(self, progress: Progress) -> None:
        """Evaluate the next stage, and wait until it has let go of its buffers."""

    def shares_work(self, progress: Progress, graph: Graph) -> bool:
        """Whether the graph needs a result of a remaining stage."""

    def rest_of(self, graph: Graph, steps: Steps, roots: list[mx.array]) -> Graph | None:
        """What is still pending after some of a plan's stages."""

    def explain(self, graph: Graph, **pace: Unpack[Pace]) -> dict[str, Any]:
        """The fields of `Moment` and of its `Buffer`s, from `_peaks/moment.py`."""

    def roles(
        self, graph: Graph | None, arrays: list[mx.array]
    ) -> list[Literal["result", "input", "idle"]]:
        """Whether the graph computes each array, or it or any other graph reads it, or neither."""

    def contains(self, graph: Graph | None, arrays: list[mx.array]) -> list[bool]: ...

    def buffers(self, arrays: list[mx.array]) -> tuple[list[int | None], list[int]]:
        """The first two fields of `Buffers`, from `_inspection/buffers.py`."""
