"""Running a script or a module as `python` would."""

import os
import pkgutil
import runpy
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib.machinery import SourceFileLoader
from types import ModuleType

from pyarray._base import imports
from pyarray._base.errors import PyArrayError
from pyarray._base.sources import is_ours
from pyarray._cpython import compat
from pyarray._probe.extension import compiled

_launcher = sys.modules.get("__main__")  # Its globals would be cleared if it were dropped.


def launch(
    target: str,
    arguments: list[str],
    budget: AbstractContextManager[None] | None,
    *,
    is_module: bool,
) -> BaseException | None:
    """Run the program and its threads to their end, and return how to exit. Errors are shown."""
    main = sys.modules["__main__"] = compat.new_main_module()
    sys.argv = ["-m" if is_module else target, *arguments]
    endings: list[BaseException] = []
    if budget:
        _note_budget_errors_in_threads(endings)
    with _noted(endings), budget or nullcontext():
        with _noted(endings):
            compiled.call_as_program(partial(_execute, main, target, is_module))
        try:
            threading._shutdown()  # type: ignore[attr-defined]
        except KeyboardInterrupt as error:
            return error
    return endings[-1] if endings else None


def _note_budget_errors_in_threads(endings: list[BaseException]) -> None:
    """Make the exit status 1 if a budget's error ends a thread. Python would exit with 0."""
    show = threading.excepthook

    def on_error(args: threading.ExceptHookArgs) -> None:
        if issubclass(args.exc_type, PyArrayError) and issubclass(args.exc_type, MemoryError):
            endings.insert(0, SystemExit(1))
        show(args)

    threading.excepthook = on_error


@contextmanager
def _noted(endings: list[BaseException]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        trace = error.__traceback__
        while trace and is_ours(trace.tb_frame.f_code.co_filename):
            trace = trace.tb_next
        if isinstance(error, SystemExit):
            # With its frames, it would pass for the holder of their arrays.
            endings.append(error.with_traceback(None))
            return
        compat.keep_as_last_error(error.with_traceback(trace))
        sys.excepthook(type(error), error, trace)
        endings.append(error if isinstance(error, KeyboardInterrupt) else SystemExit(1))


def _search_first(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path[:1] = [folder]
        imports.step_aside(folder)


def _execute(main: ModuleType, target: str, is_module: bool) -> None:
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]
    path = os.path.abspath(target)
    if is_module:
        _search_first(os.getcwd())
        run_module(target)
    elif target != "-" and pkgutil.get_importer(path):  # A folder or a zip file.
        sys.path[: 0 if sys.flags.safe_path else 1] = [path]
        imports.step_aside(path)
        run_module("__main__", alter_argv=False)
    else:
        path = "<stdin>" if target == "-" else path
        _search_first("" if target == "-" else os.path.dirname(os.path.realpath(path)))
        loader = SourceFileLoader("__main__", path)
        vars(main).update(compat.script_attributes(path), __loader__=loader)
        source = sys.stdin.buffer.read() if target == "-" else loader.get_data(path)
        exec(compile(source, path, "exec", dont_inherit=True), vars(main))
