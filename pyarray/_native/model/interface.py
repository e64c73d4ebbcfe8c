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
    plain_rise: int
    """With no plan."""


Outline = tuple[int, int, int]
"""What tells graphs apart without a replay: the number of nodes, the sum of the bytes of every
operation's results, and a number that is the same for the same classes of operation."""


class Size(TypedDict):
    operations: int
    """Those that are pending."""
    inputs: int
    """The arrays that those need, and that need nothing."""
    bytes: int
    """The buffers of those that nothing but these graphs holds."""
    slices: int
    """How many of the results would be views of part of a buffer."""


class Pace(TypedDict, total=False):
    headroom: int
    """MLX waits for its work once memory has risen by this much. 0 by default."""
    lag: Literal["none", "usual", "longest"]
    """How far MLX gets ahead of its work: not at all, as far as it may, or that far with the worst
    of luck in where earlier work has left its tasks."""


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

    def on_gpu(self, graph: Graph, architecture: str) -> Graph:
        """The same operations on a GPU such as `applegpu_g13g` or `sm_90`, to test its rules."""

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

    def highest_rise(self, graph: Graph) -> int:
        """With the worst of luck in MLX's timing, and in the buffers that its cache hands out."""

    def unknown(self, graph: Graph) -> list[str]:
        """The classes of its operations that have no rule."""

    def has_rules(self, primitive: str) -> dict[Literal["cpu", "gpu"], bool]: ...

    def stages(self, graph: Graph) -> list[Stage]:
        """Each with the longest lag, and no limit on memory."""

    def outline(self, graph: Graph) -> Outline: ...

    def can_plan(self, graph: Graph) -> bool:
        """Not in a transformation, nor if it communicates on several streams."""

    def plan(self, graph: Graph, *, room: int = 0, chunk: bool = False, pieces_of: int = 0) -> Plan:
        """The one of least arithmetic that fits the room, or else the lowest.

        With `chunk` it cuts, if nothing else fits. `pieces_of` is to test the rules of cuts: it
        cuts all that is above so many bytes, whatever that costs.
        """

    def savings(self, graph: Graph, steps: Steps) -> list[dict[str, Any]]:
        """For each region that the plan cuts, its largest buffer, with `axes` and `pieces`."""

    def planned(self, graph: Graph, steps: Steps) -> Graph:
        """The graph as the plan would rewire it. A replay of that follows the plan."""

    def follow(
        self, graph: Graph, steps: Steps, roots: list[mx.array], budget: int
    ) -> Graph | None:
        """Rewire and evaluate. Returns what is left, if MLX's counters showed the plan wrong."""

    def explain(self, graph: Graph, **pace: Unpack[Pace]) -> dict[str, Any]:
        """The fields of `Moment` and of its `Buffer`s, from `_peaks/moment.py`."""

    def roles(
        self, graph: Graph | None, arrays: list[mx.array]
    ) -> list[Literal["result", "input", "idle"]]:
        """Whether the graph computes each array, or it or any other graph reads it, or neither."""

    def contains(self, graph: Graph | None, arrays: list[mx.array]) -> list[bool]: ...

    def buffers(self, arrays: list[mx.array]) -> tuple[list[int | None], list[int]]:
        """The first two fields of `Buffers`, from `_inspection/buffers.py`."""

    def first_alike(self, arrays: list[mx.array]) -> list[int]:
        """For each, the index of the first that has its dtype and shape."""
