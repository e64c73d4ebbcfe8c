"""Where holder paths start: the variables of a program, in the order that names things best."""

import contextvars
import functools
import sys
import threading
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from itertools import chain
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import mlx.core as mx

from pyarray._base.notebook import LAST_ERROR, is_history, looped_names, shell
from pyarray._base.paths import Path, Step, StepKind, Via, root, unnamed
from pyarray._base.sources import cite, is_ours, is_plumbing, is_users
from pyarray._cpython.frames import loop_variables, package_of, stack
from pyarray._probe.probe import being_built, other_threads, variables

from .code import code_of
from .pathfinder import class_name, module_class, type_name, variable

Roots = list[tuple[Path, object]]

# The usual search reads this many frames at each end of a stack. Only a recursion is deeper.
_FRAMES_AT_AN_END = 128


def _named(space: Any) -> list[tuple[str, object]]:
    return [
        (name, obj) for name, obj in list(space.items()) if type(name) is str and name[:2] != "__"
    ]


def _namespace(space: Any, prefix: str = "") -> Roots:
    return [(root(prefix + name), obj) for name, obj in _named(space)]


def of_callable(function: Any) -> Roots:
    """Return the variables that a step function can reach, under the names that it uses."""
    if isinstance(function, functools.partial):
        code = code_of(function.func)
        names = code.co_varnames if code else ()
        if isinstance(function.func, MethodType):
            names = names[1:]
        given = dict(zip(names, function.args, strict=False)) | function.keywords
        return _namespace(given) + of_callable(function.func)
    if isinstance(function, MethodType):
        return of_callable(function.__self__) + of_callable(function.__func__)
    if not isinstance(function, FunctionType):
        return [(root(type_name(function)), function)]
    code, found = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # An empty cell.
            found[name] = cell.cell_contents
    arguments = code.co_varnames[: code.co_argcount]
    found |= zip(arguments[::-1], (function.__defaults__ or ())[::-1], strict=False)
    return _namespace(found | {name: function.__globals__.get(name) for name in code.co_names})


def _frames(wanted: Callable[[FrameType], bool], *, every: bool = False) -> Iterator[Roots]:
    """Yield the variables of each wanted frame, outermost first.

    Unless `every` is given, this leaves out the middle of a very deep stack.
    """
    threads = {thread.ident: thread.name for thread in threading.enumerate()}
    main = threading.main_thread().ident
    # Sorted, so that a name does not depend on which thread is looking.
    stacks = {ident: list(stack(top)) for ident, top in other_threads().items()}
    # With pyarray's own frames in it, this list would be in a cycle that keeps their arrays alive.
    stacks[threading.get_ident()] = [
        f for f in stack(sys._getframe(1)) if not is_ours(f.f_code.co_filename)
    ]
    for ident in sorted(stacks, key=lambda ident: (ident != main, ident)):
        name = repr(threads.get(ident, str(ident)))
        thread = Step(StepKind.THREAD, name, via=Via.THREAD, is_one_of_many=True)
        before = () if ident == main else (thread,)
        if not every:
            del stacks[ident][_FRAMES_AT_AN_END:-_FRAMES_AT_AN_END]
        for frame in reversed(stacks[ident]):
            code = frame.f_code
            if wanted(frame) and code.co_name != "<module>":
                found: Roots = [
                    ((*before, variable(code, name, obj)), obj)
                    for name, obj in _named(variables(frame))
                ]
                yield from _loops_last(found, loop_variables(code))


def _loops_last(found: Roots, names: Container[str]) -> Iterator[Roots]:
    """Yield the roots with loop variables last, since an item is better named by its container."""
    in_loop = [path[-1].name in names for path, _ in found]
    for wanted in (False, True):
        yield [entry for entry, is_in in zip(found, in_loop, strict=True) if is_in is wanted]


def _being_built() -> Roots:
    """Return the lists and dicts that have no variable yet, such as a running comprehension's."""
    return [
        (unnamed(f"{type_name(obj)} being built at {cite(code.co_filename, line)}"), obj)
        for code, line, obj in being_built()
        if not is_plumbing(code.co_filename)
    ]


def _module_code(space: Any) -> list[CodeType]:
    """Return the top-level code that is running in these globals."""
    frames = chain(*map(stack, [sys._getframe(1), *other_threads().values()]))
    return [f.f_code for f in frames if f.f_globals is space and f.f_code.co_name == "<module>"]


def near(pinned: Roots) -> Iterator[Roots]:
    """Yield the usual roots in groups. What one group reaches is named before the next is tried."""
    notebook = shell()
    history: Roots = []
    main = getattr(sys.modules.get("__main__"), "__dict__", {})
    for space in (notebook.user_ns, main) if notebook else (main,):
        found = _namespace(space)
        if notebook and space is notebook.user_ns:
            history = [entry for entry in found if is_history(entry[0][0].name)]
            history.sort(key=lambda entry: entry[0][0].name != "Out")
            found = [entry for entry in found if not is_history(entry[0][0].name)]
            history += [(root(name), space[name]) for name in ("__", "___") if name in space]
        looped = looped_names().union(*map(loop_variables, _module_code(space)))
        yield from _loops_last(found, looped)
    yield from _frames(lambda frame: is_users(frame.f_code.co_filename))
    yield from (of_namespace(module) for module in _modules() if _is_users(module))
    yield _being_built()
    yield [(root(f"{var.name}.get()"), value) for var, value in contextvars.copy_context().items()]
    yield pinned
    for (step,), value in history:
        yield [(root(step.name, Via.HISTORY), value)]
    yield [(root(f"sys.{name}", Via.EXCEPTION), getattr(sys, name, None)) for name in LAST_ERROR]


def mlx_frames() -> Roots:
    """Return the variables of running library code that uses MLX, unlike a test runner's."""
    groups = list(_frames(lambda frame: frame.f_globals.get("mx") is mx))
    # Every second group has a frame's loop variables. A layer is better named through its model.
    in_loops = chain.from_iterable(groups[1::2])
    others = [(path, obj) for path, obj in in_loops if not issubclass(type(obj), module_class())]
    return [*chain.from_iterable(groups[::2]), *others]


def library_frames() -> Roots:
    """Return the variables of all running code, but for pyarray's and the program's launcher."""
    groups = _frames(
        lambda frame: not is_ours(frame.f_code.co_filename) and package_of(frame) != "runpy",
        every=True,
    )
    return list(chain.from_iterable(groups))


def mlx_modules() -> list[ModuleType]:
    return [module for module in _modules() if _vars(module).get("mx") is mx]


def _modules() -> list[ModuleType]:
    return [m for m in sys.modules.copy().values() if issubclass(type(m), ModuleType)]


def _vars(module: ModuleType) -> Any:
    return vars(ModuleType)["__dict__"].__get__(module)


def _is_users(module: ModuleType) -> bool:
    file = _vars(module).get("__file__")
    return type(file) is str and is_users(file) and _vars(module).get("__name__") != "__main__"


def is_users_class(obj: Any) -> bool:
    if not issubclass(type(obj), type):
        return False
    name = vars(type)["__dict__"].__get__(obj).get("__module__")
    module = sys.modules.get(name) if type(name) is str else None
    return name == "__main__" or (isinstance(module, ModuleType) and _is_users(module))


def of_namespace(obj: Any) -> Roots:
    """Return the variables of a module, a class or a dict of globals."""
    if issubclass(type(obj), type):
        name = class_name(obj)
        space = vars(type)["__dict__"].__get__(obj)
        methods = [(root(f"{name}.{key}"), space.get(key)) for key in ("__init__", "__call__")]
        bases = [(root(name), base) for base in vars(type)["__mro__"].__get__(obj)]
        return _namespace(space, f"{name}.") + methods + bases
    space = _vars(obj) if issubclass(type(obj), ModuleType) else obj
    name = space.get("__name__")
    if type(name) is not str or name == "__main__":
        return _namespace(space)
    return [] if name.partition(".")[0] == "pyarray" else _namespace(space, f"{name}.")
