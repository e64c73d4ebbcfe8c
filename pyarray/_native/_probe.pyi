from collections.abc import Callable, Hashable
from types import CodeType, FrameType
from typing import Any, NoReturn, TypeVar, final

import mlx.core as mx

_T = TypeVar("_T")

def set_up(
    array: type, function: type, bound: type, transform: type, ndarray: type, local: object, /
) -> None:
    """Name MLX's and NumPy's classes, and a `threading.local`. Changes none of them."""

# Births

def birth(array: mx.array, /) -> tuple[int, int, Owner | None, list[tuple[CodeType, int]]] | None:
    """Its order, thread, open scope and calls (innermost first), if it was seen to be made."""

def order(array: mx.array, /) -> int:
    """The first of those alone, or 0."""

def births() -> int:
    """The order of the latest birth."""

def adopt(array: mx.array, is_new: bool, /) -> None:
    """Make it an `Array` of the scope that it was made in, or else of this thread."""

def adopt_unowned(array: mx.array, /) -> None:
    """Make a plain array an `Array` that only sweeps and `include_untracked` scopes free."""

def is_tracked(array: mx.array, /) -> bool:
    """Whether `adopt` has had it."""

def set_class(array: mx.array, cls: type, /) -> None: ...

# Owners

@final
class Owner:
    """A scope or a thread, and the arrays that it owns. It keeps none of them alive."""

    @property
    def thread(self) -> int:
        """The thread that opened the scope."""

    def open(self, anchor: FrameType | None, /) -> None:
        """Arm the probe, and own what is made under this frame, or else on this thread."""

    def close(self) -> None:
        """Pass the arrays to the scope that this one was opened in. May be called again."""

    def arrays(self, tracked: bool | None, /) -> list[mx.array]:
        """The tracked ones, the others, or with None all."""

finished: Owner
"""Has the `Array`s of threads that have ended."""
unowned: Owner
"""Has what `adopt_unowned` adopted outside any scope."""

def running_owners() -> list[Owner]:
    """The scopes that the calling code is inside, innermost first, and then its thread."""

def open_scopes() -> list[Owner]: ...

# Hooks

def install(
    plain: list[Any], constructors: list[Any], evaluators: list[Any], for_good: list[Any], /
) -> None:
    """List the functions to hook while the probe is armed. The last group is hooked at once."""

def watch(token: Hashable, stacks: bool, on_evaluation: Callable[[], object] | None, /) -> None:
    """Arm the probe. The callback runs after each evaluation, on its thread, and may raise."""

def unwatch(token: Hashable, /) -> None:
    """May be called again."""

def is_armed() -> bool: ...
def evaluations() -> int:
    """How many the probe has seen."""

def address(array: mx.array, /) -> int:
    """Where the first element of an evaluated array is. NumPy could tell, but not for bfloat16."""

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
    cls: type,
    freed_classes: dict[type, type],
    refuse: Callable[[mx.array], NoReturn],
    explain: Callable[[Function, Exception, list[Any]], None],
    wrap: Callable[[Any], object],
    /,
) -> None:
    """Name `Array`, and what to call for a freed argument, an error, and a returned function."""

def refuse_freed(tree: object, /) -> None:
    """Raise if any array in these lists, tuples and dicts is freed."""

# Holders. No user code runs in these.

def held_by(holder: object, /) -> list[Any]:
    """What it holds directly: nothing through modules, classes or globals."""

def is_globals(obj: object, /) -> bool: ...
def arrays_under(roots: list[Any], /) -> list[mx.array]:
    """Nearest first."""

def not_under(arrays: list[mx.array], roots: list[Any], /) -> list[mx.array]:
    """Those of these distinct arrays that no root holds. Quickest if no other list has them."""

def is_temporary(arguments: tuple[object, ...], index: int, /) -> bool:
    """Whether only the tuple refers to this item."""

def overwrite(
    arrays: list[mx.array],
    values: list[mx.array] | None,
    classes: list[type] | None,
    spared: mx.array,
    all_or_none: bool,
    /,
) -> dict[int, bool]:
    """Give each array its value and class if that is safe and it is not `spared`.

    Returns the indices of the others, each with whether a view is the reason. With no values,
    nothing changes.
    """

# The heap and the threads

def instances(*classes: type) -> list[Any]:
    """Every instance of these classes of MLX's and of their subclasses."""

def all_but_tuples(generation: int, /) -> list[Any]:
    """A generation's objects. Not its tuples: another thread may be building one."""

def variables(frame: FrameType, /) -> dict[str, Any]:
    """A copy of the frame's variables. The frame and its `locals()` stay as they are."""

def other_threads() -> dict[int, FrameType]:
    """The innermost frame of every other thread."""

def call_unless_moved(tops: dict[int, FrameType], function: Callable[[], _T], /) -> _T | None:
    """Call a C function if these threads are still in these frames, before any can wake."""

def call_together(*functions: Callable[[], object]) -> None:
    """Call C functions in turn, with no other thread and no KeyboardInterrupt in between."""
