"""The types of the compiled model's functions. `module.cpp` has the same names."""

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
    """The plan's rise if buffers come from MLX's cache, where they can be a little too large."""
    arithmetic: float
    """The arithmetic of the graph with no plan, in multiply-adds."""
    extra_arithmetic: float
    """The multiply-adds that the plan adds. It is below zero if a slice has saved work."""
    is_cut: bool
    finest_piece: int
    """The smallest piece that the search may aim at, or 0 if the plan cuts nothing."""
    plain_rise: int
    """How far memory would rise with no plan."""


class Outline(TypedDict):
    """A pending graph in a compact form that is quick to make. It refers to no array."""

    lists: object
    nodes: int
    pending_bytes: int
    """The sum of the bytes of every operation's results."""
    form: int
    """A hash that is the same for graphs that differ only in the lengths of their axes."""
    bound: int | None
    """The most that memory could rise, or None if an operation has no quick bound."""
    has_products: bool
    """Whether it has a matmul, a convolution or the like, as any use of a model does."""
    has_weights: bool
    """Whether it has stubs of offloaded weights. Those are leaves, until the graph is bound."""
    lacks_weights: bool
    """Whether any of those weights is not in memory."""
    needs_stages: bool
    """Whether it reads so much from files that it should have a plan, even if it fits."""


class Counters(TypedDict):
    """What offloading has done in this process."""

    is_active: bool
    weights_bytes: int
    """What the weights that are alive would take in memory."""
    read_bytes: int
    spilled_bytes: int


class Needs(TypedDict):
    """What an evaluation would need with its weights offloaded. See `offload/forecast.h`."""

    work: Outline | None
    weights: int
    converting: int
    dense: int
    dense_reads: int
    fresh: int
    tables: int
    rows: int
    together: int
    tables_together: int
    arithmetic: float
    has_experts: bool


Progress = NewType("Progress", object)
"""The stages of a plan that have yet to run. It keeps no array alive."""


class Size(TypedDict):
    operations: int
    """How many operations are pending."""
    inputs: int
    """How many evaluated arrays the pending operations need."""
    bytes: int
    """The size of those inputs' buffers that nothing but these graphs holds."""
    slices: int
    """How many of the results would be views of part of a buffer."""


Lag = Literal["none", "usual", "longest", "late"]
"""How far MLX gets ahead of its work.

That is not at all, as far as it may, or that far with the worst of luck in where earlier work has
left its tasks. With "late", a GPU's finished task also keeps its inputs until the next one has been
handed out.
"""


class Pace(TypedDict, total=False):
    headroom: int
    """MLX waits for its work once memory has risen by this much. It is 0 by default."""
    lag: Lag


class Largest(TypedDict):
    """The largest buffer that some operations make."""

    bytes: int
    operation: str
    shape: list[int]
    dtype: str
    is_workspace: bool


Kind = tuple[int, int, int]
"""A kind of operation: a number for its class, its result's axes, and the last one's length."""


class Stage(TypedDict):
    highs: list[tuple[Kind, int]]
    """For each kind, the highest rise that one of its operations reaches."""
    largest: Largest | None


class Model(Protocol):
    """The compiled model.

    Reading a graph that another thread is evaluating crashes, so go through `_arrays/graph.py`.
    """

    def outline(self, roots: list[mx.array]) -> Outline | None:
        """Return an outline of the roots' pending graph, or None if nothing is pending."""

    def tidy_origins(self) -> None:
        """At the next birth, forget where evaluated nodes were made.

        Calling `outline` cancels that.
        """

    def expand(self, outline: Outline) -> Graph: ...

    def covers(self, outline: Outline, other: Outline) -> bool:
        """Whether `other`, of the same form, is nowhere larger and holds nothing more."""

    def read(
        self,
        roots: list[mx.array],
        *,
        resident: list[mx.array] = ...,
        stages: list[list[mx.array]] = ...,
        on_default_streams: bool = False,
    ) -> Graph | None:
        """Return a copy of the roots' pending graph, or None if nothing is pending.

        The `stages` count as evaluated first, in turn, and their arrays as let go of after that.
        With `on_default_streams`, this raises BlockingIOError if any work is on a stream that is
        not this thread's default.
        """

    def settings_of(self, array: mx.array, primitive: str) -> list[int] | None:
        """Return what `settings.h` reads of the nearest such operation, if there is one."""

    def drop_rules(self, primitive: str) -> None:
        """Treat this class of primitive as having no rule. Call this before any graph is read."""

    def bound_on_gpu(self, outline: Outline) -> int | None:
        """Return the outline's bound as if its operations were on a GPU. This is for tests."""

    def on_gpu(self, graph: Graph, architecture: str) -> Graph:
        """Return the graph as if on a GPU such as `applegpu_g13g` or `sm_90`. This is for tests."""

    def cut_root(self, graph: Graph, box: list[tuple[int, int]]) -> list[tuple[int, int]] | None:
        """Return the part of the root's first input that computing `box` reads.

        This is for tests.
        """

    def sizes(
        self,
        groups: list[list[mx.array]],
        *,
        on_streams_of: list[mx.array] = ...,
        evaluated: Graph | None = None,
    ) -> list[Size | None]:
        """Measure each group's pending graph, leaving out what earlier groups' graphs have.

        The entry is None for a graph with work on a stream where none of `on_streams_of` is. The
        bytes leave out the inputs that the `evaluated` graph has just made.
        """

    def rise(self, graph: Graph, **pace: Unpack[Pace]) -> int: ...

    def padded_rise(self, graph: Graph, **pace: Unpack[Pace]) -> int:
        """Return the rise if buffers come from MLX's cache, and are a little too large."""

    def highest_rise(self, graph: Graph) -> int:
        """Return the rise with the worst luck in MLX's timing and in the buffers that it reuses."""

    def unknown(self, graph: Graph) -> list[str]:
        """Return the classes of the graph's operations that have no rule."""

    def has_rules(self, primitive: str) -> dict[Literal["cpu", "gpu", "settings"], bool]: ...

    def stages(self, graph: Graph) -> list[Stage]:
        """Return the highest rise of each stage, with the longest lag and no limit on memory."""

    def count_nodes(self, graph: Graph) -> int: ...

    def can_plan(self, graph: Graph) -> bool:
        """Whether the graph is outside any transform, and communicates on one stream at most."""

    def plan(
        self,
        graph: Graph,
        *,
        room: int = 0,
        chunk: bool = False,
        for_report: bool = False,
        pieces_of: int = 0,
    ) -> Plan:
        """Return the plan of least arithmetic that fits the room, or else the lowest plan.

        With `chunk` it cuts, if nothing else fits. With `for_report` the search takes less memory,
        and stops at fewer pieces. `pieces_of` is for tests: it cuts all that is above so many
        bytes, whatever that costs.
        """

    def savings(self, graph: Graph, steps: Steps) -> list[dict[str, Any]]:
        """Return the largest buffer of each region that the plan cuts, with `axes` and `pieces`."""

    def planned(self, graph: Graph, steps: Steps) -> Graph:
        """Return the graph as the plan would rewire it. A replay of that graph follows the plan."""

    def begin_plan(
        self, graph: Graph, steps: Steps, roots: list[mx.array], unfinished: list[Progress]
    ) -> Progress:
        """Rewire MLX's own graph, and return the stages to run.

        There are none if the graph has changed since it was read.

        The result is also appended to `unfinished`, before any interrupt can come.
        """

    def rise_ahead(self, progress: Progress) -> int | None:
        """The most that the remaining stages add to active memory, or None if none remain."""

    def evaluate_stage(self, progress: Progress) -> None:
        """Evaluate the next stage, and wait until it has let go of its buffers."""

    def shares_work(self, progress: Progress, graph: Graph) -> bool:
        """Whether the graph needs a result of one of the plan's remaining stages."""

    def rest_of(self, graph: Graph, steps: Steps, roots: list[mx.array]) -> Graph | None:
        """Return the graph that is still pending after some of a plan's stages."""

    def explain(
        self, graph: Graph, arrays: list[mx.array] = ..., **pace: Unpack[Pace]
    ) -> dict[str, Any]:
        """Return the highest moment, as the fields of `Moment` in `_peaks/moment.py`.

        It also says what the graph does with the program's `arrays`.
        """

    def first_stacks(self, arrays: list[mx.array]) -> list[Any]:
        """Return the stack that made each array, or None. Its Python object may be newer."""

    def kept_if_postponed(self, outline: Outline, array: mx.array) -> int | None:
        """Return the bytes that the array would keep alive if it were left pending.

        It is None if another array or graph holds its node too, or if those bytes are too many.
        """

    def as_if_postponed(self, outline: Outline, arrays: list[mx.array]) -> Outline:
        """Return the outline as `postpone` would leave it."""

    def postpone(self, roots: list[mx.array], arrays: list[mx.array]) -> None:
        """Give each array a copy of its node, so that evaluating the roots leaves it pending."""

    def roles(
        self, graph: Graph | None, arrays: list[mx.array]
    ) -> list[Literal["result", "input", "idle"]]:
        """Return for each array whether the graph computes it, any graph reads it, or neither."""

    def contains(self, graph: Graph | None, arrays: list[mx.array]) -> list[bool]:
        """Return for each array whether the graph has it, or an input on the same buffer."""

    def buffers(self, arrays: list[mx.array]) -> tuple[list[int | None], list[int]]:
        """Return the `sizes` and `owners` of `Buffers` in `_arrays/buffers.py`."""

    # Offloading. Call the functions that return new arrays `quietly`.

    def set_offloading(self, active: bool, spill_folder: bytes = ...) -> None: ...

    def offloaded(self) -> Counters: ...

    def make_stubs(
        self, arrays: list[mx.array], offsets: list[int], descriptor: int, name: bytes
    ) -> None:
        """Make stubs of pending arrays whose bytes are at these offsets in an open file."""

    def are_stubs(self, arrays: list[mx.array]) -> list[bool]:
        """Return for each array whether it is a stub that is large enough to stay one."""

    def check_stubs(self, arrays: list[mx.array]) -> None:
        """Raise if one of the stubs needs a file that has changed."""

    def failed_reads(self) -> tuple[int, str]:
        """Return how many reads have failed on a stream, and the message of the last."""

    def withdraw_failed(self) -> None:
        """Make each array that was computed from a failed read raise at every use."""

    def stand_in(self, stub: mx.array) -> mx.array:
        """Return an array with the stub's value, to evaluate in its place."""

    def fold_held(self, outline: Outline, roots: list[mx.array]) -> list[mx.array] | None:
        """Make stubs of the held arrays that are derived from weights, where that takes no work.

        Return those that must be computed next, or None if nothing was left to do.
        """

    def twins_of(self, array: mx.array) -> list[mx.array]:
        """Return a new node like a pending array, and like each of its siblings."""

    def adopt(self, array: mx.array, values: list[mx.array]) -> None:
        """Make stubs of a pending array and its siblings, given their evaluated twins."""

    def bind_kept(self, outline: Outline, roots: list[mx.array]) -> bool:
        """Point the graph at the kept copies of its weights, if all have one."""

    def narrow(self, roots: list[mx.array]) -> None:
        """Have the graph read only the rows and slices that it needs of weights not in memory."""

    def bind(self, roots: list[mx.array], budget: int, may_go_over: bool) -> int:
        """Evict and read weights for an evaluation, and point its graph at copies or at reads.

        Roots that are stubs become ordinary arrays. If those do not fit, it returns the bytes that
        they need, and otherwise 0. Call it only while no other evaluation runs.
        """

    def evict_to(self, limit: int) -> None: ...

    def with_constants(self, results: list[mx.array], to_file: bool) -> list[mx.array]:
        """Return copies of traced results, with a constant in place of each stub."""

    def note_loaded(self, arrays: list[mx.array]) -> None:
        """Remember arrays that would be stubs under a budget that offloads."""

    def forget_loaded(self, arrays: list[mx.array] = ...) -> None:
        """Forget these arrays, or else all."""

    def resident_weights(self) -> int:
        """Return the active memory that offloading could give back."""

    def key_of_weights(self, outline: Outline) -> int:
        """Return a hash of which loaded arrays the graph has."""

    def forecast(self, outline: Outline, roots: list[mx.array]) -> Needs:
        """Call this before the evaluation. It remembers what that derives from loaded arrays."""
