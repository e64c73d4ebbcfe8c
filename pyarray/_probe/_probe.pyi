from collections.abc import Callable, Hashable
from types import CodeType, FrameType
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypeVar, final

import mlx.core as mx

_T = TypeVar("_T")
_Calls: TypeAlias = list[tuple[CodeType, int]]

def set_up(
    *,
    array: type,
    function: type,
    bound_method: type,
    transform: type,
    default_device: object,
    set_default_device: object,
    random: object,
    built: object,
    unbuilt: object,
) -> None:
    """Tell the probe of MLX's classes, two of its functions and `mx.random`. It changes none.

    The last two arguments are instances of nanobind's, by which the probe checks that it can tell
    them apart.
    """

def is_array(obj: object, /) -> bool:
    """Whether the object is an MLX array, of any class, whose `__init__` has reached MLX's."""

# Births

def birth_stack(array: mx.array, /) -> Stack | None:
    """Return the stack that made the array, if the probe recorded one."""

def order(array: mx.array, /) -> int:
    """Return the tick at which the array was born, or 0 if the probe did not see that."""

def recorded(group: int = 0, /) -> list[mx.array]:
    """Return every array that has a record and is not in this stable group, in no order."""

def count_recorded() -> int: ...
def join_stable_group(arrays: list[mx.array], group: int, /) -> None:
    """Put the arrays in the numbered group. An array leaves it when it is updated or freed."""

def remember(array: mx.array, /) -> None:
    """While the probe is armed, give an older array a record."""

def adopt(array: mx.array, is_new: bool, /) -> None:
    """Make the array an `Array` of the scope that it was made in, or else of this thread."""

def adopt_unowned(array: mx.array, /) -> None:
    """Make a plain array an `Array` that only sweeps and `include_untracked` scopes free."""

def is_tracked(array: mx.array, /) -> bool:
    """Whether the array has been passed to `adopt`."""

def set_class(array: mx.array, cls: type, /) -> None: ...

# Owners

@final
class Owner:
    """A scope or a thread, and the arrays that it owns. It keeps none of them alive."""

    @property
    def is_this_threads(self) -> bool:
        """Whether the calling thread opened the scope."""

    def open(self, anchor: FrameType | None, /) -> None:
        """Arm the probe, and own what is made under this frame, or else on this thread."""

    def close(self) -> None:
        """Pass the arrays to the scope that this one was opened in. May be called again."""

    def arrays(self, tracked: bool | None, /) -> list[mx.array]:
        """Return this owner's tracked arrays, or its plain ones, or with None all."""

finished: Owner
"""The owner of the `Array`s of threads that have ended."""
unowned: Owner
"""The owner of the arrays that `adopt_unowned` adopted outside any scope."""

def running_owners() -> list[Owner]:
    """The scopes that the calling code is inside, innermost first, and then its thread."""

def open_scopes() -> list[Owner]: ...

# Hooks

def install(roles: list[tuple[Any, str]], /) -> None:
    """Name the hook of each function, for while the probe is armed. See `roles` in hooks.c."""

def follow(function: object, /) -> None:
    """Hook a function for good. The hook only passes the call on while the probe is disarmed."""

def guard_freed_arrays(
    *,
    explain: Callable[[Exception, list[Any], bool], None],
    check_export: Callable[[Any], object],
) -> None:
    """From now on, keep the hooks on evaluating, exporting and transformed functions in place.

    `explain` gets the error and the arguments of such a call that failed, and whether it ran the
    first of those. It may raise another. `check_export` gets a function or an exporter,
    and returns what to export in its place.
    """

def is_armed() -> bool: ...
def chosen_cache_limit() -> int | None:
    """Return the limit that the program last gave MLX's buffer cache while the probe was armed."""

def address(array: mx.array, /) -> int:
    """Return the address of an evaluated array's first element. NumPy cannot for bfloat16."""

# Watching. The clock ticks at each birth and each evaluation.

def watch(
    token: Hashable,
    recording: bool = False,
    callback: Callable[[bool], int | None] | None = None,
    cleared: Callable[[bool], None] | None = None,
) -> None:
    """Arm the probe. For a recording it also notes stacks, uses and traces.

    The callback gets True after each evaluation, on its thread. It gets False at the first birth
    or allocation, and after a birth at the tick that it last returned. An error comes from the
    program's call.

    `cleared` gets True after `gc.collect()`, and False after `mx.clear_cache()`.
    """

def unwatch(token: Hashable, /) -> None:
    """Stop watching for this token, and disarm the probe if nothing else needs it.

    May be repeated.
    """

def before_allocations(
    callback: Callable[[list[mx.array], object, int, list[Callable[[bool], None]]], object] | None,
    /,
) -> None:
    """While something watches, call this before each evaluation and each copy of data into MLX.

    It gets the arrays to evaluate, the data to copy, the kind of call (`CallKind` in probe.h)
    and a list. What it appends there is called afterwards, with whether the call succeeded.
    Unlike the other callbacks, it is not itself called `quietly`.

    It may return a function. MLX then gets the tuple of arguments that this returns for those of
    the call.
    """

def intercept(function: object, instead: Callable[..., object] | None, /) -> None:
    """Call `instead` in place of one of MLX's functions that load, save safetensors or export.

    If it returns `NotImplemented`, the call goes on as usual. This needs the function's hook.
    """

def note_moment() -> int:
    """Advance the clock, so that each earlier use is before the tick returned, and no later one."""

def note_work() -> None:
    """Say that the program does more than read a value: its next evaluation ends a round."""

def quietly(function: Callable[[], _T], /) -> _T:
    """Call the function so that what it does with MLX is no part of a recording or a budget."""

class _Counters(NamedTuple):
    ticks: int
    evaluations: int
    gradients: int
    """How often `grad` and its like have run while the probe was armed."""
    own_steps: int
    """The births and evaluations that this thread was seen to make `quietly`."""
    captures_used: int
    """The tick of the last call of a compiled function that may have arrays as constants."""
    rounds: int
    """The evaluations, less those that only read a value, as `lengths[0].item()` does."""

def counters() -> _Counters: ...
def in_flight() -> bool:
    """Whether another thread is seen evaluating, or an `async_eval` that nothing has waited for."""

def unseen_threads() -> list[int]:
    """Return the threads that may be in a call to MLX that began before the probe was watching."""

def call_unless_evaluating(function: Callable[[], _T], /) -> _T:
    """Call a C function before any thread can begin to evaluate. BlockingIOError if one is."""

def call_as_evaluation(function: Callable[[], _T], /) -> _T:
    """Call a function that evaluates without passing a hook, so that other threads know of it."""

@final
class Life:
    """The dates of an array's birth, last use and death. This object outlives the array."""

    born: int
    used: int
    """The tick at which the array was last an operation's input, or was read."""
    round: int
    """How many rounds of work came before the array's birth."""
    died: int
    """One more than the evaluations that came before the array's death, or 0 while it lives."""
    ended: int
    """The tick of the array's death, or 0 while it lives."""
    captured: bool
    """Whether a compiled function has the array as a constant, and so uses it unseen."""

@final
class Stack:
    @property
    def calls(self) -> _Calls: ...
    @property
    def key(self) -> int:
        """A hash of the calls, which holds for as long as this stack lives."""
    @property
    def module(self) -> int:
        """The id that the innermost `nn.Module` among the callers had, or 0."""

def call_as_program(function: Callable[[], _T], /) -> _T:
    """Call the function, and leave the caller's own frames out of the stack of each birth."""

def send_origins(hook: object, /) -> None:
    """While recording, pass each new array and its `Stack` to this capsule's function."""

def is_tracing() -> bool:
    """Whether this thread is in a transform that began while the probe was armed."""

def life(array: mx.array, /) -> Life | None: ...
def traced() -> list[tuple[Any, int, int, _Calls, bool]]:
    """Return each live function from `compile` or `vmap` whose body ran outside other transforms.

    With each come the number of its traces, their operations in all, the calls that led to the last
    trace, and whether it has read an array from outside its arguments.
    """

def lost_captures() -> int:
    """How many arrays have died that a trace read from outside its arguments."""

def log_births(log: list[tuple[int, _Calls]] | None, /) -> None:
    """Append the size and calls of each large array to the list, until it is full or replaced."""

# Tracked functions

class Function:
    """Calls a function of MLX's, refusing freed arguments and tracking the results."""

    __wrapped__: Any
    def __new__(cls, wrapped: Callable[..., Any], /) -> Function: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def __getattr__(self, name: str) -> Any: ...
    def __setattr__(self, name: str, value: object) -> None: ...

@final
class Method(Function): ...

def set_up_tracking(
    *, array: type, freed_classes: dict[type, type], refuse: Callable[[mx.array], NoReturn]
) -> None:
    """Name `Array`, and what to call for a freed argument."""

def refuse_freed(tree: object, /) -> None:
    """Raise if any array in these lists, tuples and dicts is freed."""

# Holders. No user code runs in these.

def held_by(holder: object, /) -> list[Any]:
    """Return the objects that the holder refers to directly, but no module, class or globals."""

def is_globals(obj: object, /) -> bool: ...
def arrays_under(roots: list[Any], /) -> list[mx.array]:
    """Return the arrays that the roots hold, nearest first."""

def not_under(arrays: list[mx.array], roots: list[Any], /) -> list[mx.array]:
    """Return the arrays that no root holds.

    The list must have each array once. This is quickest if no other list has them.
    """

def is_temporary(arguments: tuple[object, ...], index: int, /) -> bool:
    """Whether nothing but the tuple refers to its item at this index."""

def overwrite(
    arrays: list[mx.array],
    *,
    values: list[mx.array] | None,
    classes: list[type] | None,
    spared: mx.array | None,
    all_or_none: bool,
) -> dict[int, type | None]:
    """Give each array its value and class if that is safe and it is not `spared`.

    Returns the indices of the others, each with the class of any holder that may point into it.
    With no values, nothing changes.
    """

# The heap and the threads

def instances(*classes: type) -> list[Any]:
    """Every instance of these classes of MLX's and of their subclasses."""

def containers_of(objects: list[Any], ignored: list[Any], /) -> list[Any] | None:
    """Return the lists and dicts that hold any of the objects, by a scan of the whole heap.

    It is None if anything else may hold one. The `ignored` do not count as holders.
    """

def all_but_tuples(generation: int, /) -> list[Any]:
    """Return a generation's objects, but not its tuples: another thread may be building one."""

def variables(frame: FrameType, /) -> dict[str, Any]:
    """A copy of the frame's variables. The frame and its `locals()` stay as they are."""

def being_built() -> list[tuple[CodeType, int, Any]]:
    """The lists and dicts in this thread's unfinished expressions, each with its code and line."""

def lone_variables() -> list[tuple[mx.array, CodeType, int, str]]:
    """Return the arrays whose only reference is a local variable in one of this thread's frames.

    With each come the frame's code, the offset of its running instruction, and the variable's name.
    """

def other_threads() -> dict[int, FrameType]:
    """The innermost frame of every other thread."""

def call_together(*functions: Callable[[], object]) -> None:
    """Call C functions in turn, with no other thread and no KeyboardInterrupt in between."""

def call_on_device(device: mx.Device, function: Callable[[], _T], /) -> _T:
    """Call the function with the probe armed, and with `device` as this thread's default."""

# The process

def process_bytes() -> int:
    """The physical footprint on macOS, and the resident size on Linux."""

def malloc_bytes() -> int:
    """Return the bytes that C and C++ code has allocated."""

def insist_on_sigterm(seconds: int, /) -> None:
    """Make sure that SIGTERM ends the process, even while the main thread is in C code.

    Call this on the main thread, right after giving SIGTERM a Python handler. Once the signal has
    come it is repeated, and after `seconds` it ends the process regardless.
    """
