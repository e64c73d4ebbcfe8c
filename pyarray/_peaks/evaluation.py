"""One call that makes MLX allocate, as recordings and budgets see it.

The probe calls `_begin` before each evaluation and each copy of data into MLX. That makes one
`Evaluation` and gives it to every watcher, so that they share one reading of its graph.
"""

import enum
import sys
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import mlx.core as mx

from pyarray._cpython.locking import is_held_here
from pyarray._model.interface import Graph, Model, Needs, Outline, Plan
from pyarray._probe import probe
from pyarray._records.budgets import Limit, Refusal

from .moment import headroom

Ending = Callable[[bool], None]
"""A watcher's callback for after the program's call. It gets whether the call succeeded."""
Watcher = Callable[["Evaluation"], Ending | None]

# `a[i]` is a gather and a squeeze of an array and an index, and `a[i, j]` a little more.
_NODES_OF_A_PICK, _BYTES_OF_A_PICK = 6, 32

_watchers: dict[object, Watcher] = {}
_running = set[int]()
"""The ids of the evaluations that have an outline, and that some watcher may yet explain."""


class CallKind(enum.IntEnum):
    """The calls that make MLX allocate. `CallKind` in `probe.h` has the same values."""

    COPY = 0
    EVAL = 1
    ASYNC = 2
    READ = 3
    """A read of values, such as `item()`, printing or saving."""
    BUFFER = 4
    """A read through the buffer protocol. NumPy ignores its error, and tries another way."""
    VIEW = 5
    """Any other read that gives a view of the array's memory, such as DLPack's."""


class Followed(NamedTuple):
    """A plan that a budget put in place of MLX's own evaluation."""

    graph: Graph
    plan: Plan
    level: int
    """The memory that was active when the plan began."""


class Evaluation:
    def __init__(
        self, arrays: list[mx.array], source: object, kind: int, call: tuple[int, int]
    ) -> None:
        self.arrays, self.source = arrays, source
        """The arrays to evaluate, or else the data to copy in.

        Both are let go of as the work starts.
        """
        self.is_copy = not arrays
        self.kind = kind
        self.may_be_ignored = kind == CallKind.BUFFER
        """Whether the caller may ignore an error and try another way, as NumPy does."""
        self.call = call
        """The id of the frame that made the call, and the instruction that it is at."""
        self.level = mx.get_active_memory()
        self.counter = mx.get_peak_memory()
        """MLX's peak counter before the call."""

        self.model: Model | None = None
        self.outline: Outline | None = None
        self.room = 0
        """How far memory could rise before MLX would wait for its work."""

        self.admit: Callable[[Evaluation], None] | None = None
        """A budget's decision. It runs after every watcher, since it may evaluate the arrays."""
        self.limit: Limit | None = None
        """The smallest budget in force."""
        self.plans: list[Followed] = []
        """The plans that were followed.

        Any after the first is for what an earlier one left undone.
        """
        self.refusal: Refusal | None = None
        self.replace_arguments: Callable[[object], object] | None = None
        """Gives the arguments for MLX's own function, if `arrays` are no longer the call's."""

    def read(self, model: Model) -> Outline | None:
        """Read and return the graph's outline.

        A watcher that may need the graph calls this beforehand, since evaluating takes it apart.
        """
        if not self.model:
            self.model, self.outline, self.room = model, model.outline(self.arrays), headroom()
            if self.outline:
                _running.add(id(self))
        return self.outline

    def read_again(self, *, after_other_calls: bool = False) -> Outline | None:
        """Read the outline of a graph that has changed, as has the memory that is active."""
        if after_other_calls:  # Their peaks are their own.
            self.counter = mx.get_peak_memory()
        model, self.model, self.level = self.model, None, mx.get_active_memory()
        vars(self).pop("graph", None)
        return self.read(model) if model else None

    def _end(self, succeeded: bool) -> None:
        _running.discard(id(self))
        if self.model and not _running:
            self.model.tidy_origins()

    @cached_property
    def graph(self) -> Graph | None:
        """The graph that was evaluated, or None if nothing was pending or no watcher read it."""
        return self.model.expand(self.outline) if self.model and self.outline else None

    @cached_property
    def needs(self) -> Needs:
        """What it would need with its weights offloaded. Ask before the work starts."""
        assert self.model and self.outline
        return self.model.forecast(self.outline, self.arrays)

    def graph_as_run(self) -> Graph | None:
        if self.model and self.plans:
            graph, plan, _ = self.plans[-1]
            return self.model.planned(graph, plan["steps"])
        return self.graph

    @property
    def only_reads(self) -> bool:
        """Whether the call is known to compute nothing, or only to read one element."""
        if self.is_copy or not self.model:
            return False
        return not self.outline or (
            self.kind in (CallKind.READ, CallKind.BUFFER, CallKind.VIEW)
            and self.outline["nodes"] <= _NODES_OF_A_PICK
            and self.outline["pending_bytes"] <= _BYTES_OF_A_PICK
        )

    @property
    def is_measured(self) -> bool:
        """Whether MLX's peak counter shows this evaluation's peak, having risen during it."""
        return mx.get_peak_memory() > self.counter

    def peak_above(self, known: int) -> int | None:
        """Return the most that was active in this finished call, if that beats `known`.

        A measured tie wins too: another thread's short evaluation may have seen this one's peak.
        """
        if self.is_measured:
            peak = mx.get_peak_memory()
            return peak if peak >= known else None
        if self.counter <= known:
            return None
        peak, bound = mx.get_active_memory(), self.outline["bound"] if self.outline else 0
        if bound is None or self.level + bound > known:
            peak = max(peak, self.modelled_peak)
        return min(peak, self.counter) if peak > known else None

    @cached_property
    def modelled_peak(self) -> int:
        if not self.model or not (graph := self.graph_as_run()):
            return 0
        level = self.plans[-1].level if self.plans else self.level
        return level + self.model.rise(graph, headroom=self.room)


def watch(token: object, watcher: Watcher, *, first: bool = False) -> None:
    """Call `watcher` before each allocation, on its thread, while the probe is watching.

    An error from it, or from the ending that it returns, comes from the program's call.
    """
    global _watchers
    _watchers = {token: watcher} | _watchers if first else _watchers | {token: watcher}
    probe.before_allocations(_begin)


def unwatch(token: object) -> None:
    _watchers.pop(token, None)
    if not _watchers:
        probe.before_allocations(None)


def _begin(arrays: list[mx.array], source: object, kind: int, endings: list[Ending]) -> object:
    if is_held_here():
        return None
    evaluation = Evaluation(arrays, source, kind, _call())
    try:
        for watcher in list(_watchers.values()):
            if ending := watcher(evaluation):
                endings.append(ending)
        if not evaluation.only_reads:
            probe.note_work()
        if evaluation.admit:
            evaluation.admit(evaluation)
            if not evaluation.plans:  # The budget may have waited for earlier work, or evicted.
                evaluation.level = min(evaluation.level, mx.get_active_memory())
        return evaluation.replace_arguments
    finally:
        evaluation.arrays, evaluation.source, evaluation.replace_arguments = [], None, None
        if id(evaluation) in _running:
            endings.append(evaluation._end)


def _call() -> tuple[int, int]:
    frame = sys._getframe(1).f_back
    return (id(frame), frame.f_lasti) if frame else (0, 0)
