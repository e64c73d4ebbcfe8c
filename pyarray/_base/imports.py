"""Importing beside a watched program, without changing what its own imports find.

A program may have a `random.py` or an `inspect.py` of its own. It must get that one, and pyarray
the standard library's. So this file imports next to nothing itself.
"""

import os
import sys
from importlib.machinery import BuiltinImporter, FrozenImporter, ModuleSpec, PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container
    from types import ModuleType
    from typing import Any

_aside: "dict[str, ModuleType]" = {}
"""The standard modules that pyarray uses, and whose names are the program's."""


def _split(path: list[str]) -> tuple[list[str], list[str]]:
    """Return the folders that are searched before the standard library, and the rest."""
    standard = os.path.dirname(os.__file__)
    start = path.index(standard) if standard in path else 0
    return path[:start], path[start:]


def _shadowed(folders: list[str]) -> dict[str, str]:
    """Return the files in these folders that hide a module of the standard library, by name."""
    specs = (PathFinder.find_spec(name, folders) for name in sys.stdlib_module_names)
    return {
        spec.name: spec.origin
        for spec in specs
        if spec and spec.origin
        if not BuiltinImporter.find_spec(spec.name) and not FrozenImporter.find_spec(spec.name)
    }


def _take(modules: "dict[str, ModuleType]", packages: "Container[str]") -> "dict[str, ModuleType]":
    return {name: modules.pop(name) for name in [*modules] if name.partition(".")[0] in packages}


def step_aside(folder: str) -> None:
    """Unload the standard modules that a program in this folder has its own versions of."""
    loaded = list(sys.modules)
    # What the interpreter imported as it started hides the program's modules without pyarray too.
    at_start = loaded[: loaded.index("site" if "site" in loaded else "__main__")]
    _aside.update(_take(sys.modules, _shadowed([folder]).keys() - at_start))


class apart:
    """Return a `with` block in which the standard library's modules come before the program's.

    It does nothing unless the program has a module with a standard name.
    """

    def __enter__(self) -> None:
        ahead, self._rest = _split(sys.path)
        is_nested = any(isinstance(finder, apart) for finder in sys.meta_path)
        self._names = {
            name
            for name, file in ({} if is_nested else _shadowed(ahead)).items()
            if name not in sys.modules or getattr(sys.modules[name], "__file__", None) == file
        }
        if self._names:
            self._theirs = _take(sys.modules, self._names)
            sys.modules.update(_take(_aside, self._names))
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self._names:
            return None
        if spec := PathFinder.find_spec(name, self._rest):
            return spec
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)  # On this platform.

    def __exit__(self, *exc_info: object) -> None:
        if self._names:
            sys.meta_path.remove(self)
            _aside.update(_take(sys.modules, self._names))
            sys.modules.update(self._theirs)


class _Waiter:
    """An import finder that calls a callback once a module has been imported.

    It stays on `sys.meta_path` for good, since another thread may be going through that list.
    """

    def __init__(self, name: str, callback: "Callable[[], object]") -> None:
        self._name, self._pending = name, [callback]

    def find_spec(self, name: str, *where: "Any") -> ModuleSpec | None:
        if name != self._name or not self._pending:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, *where) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: "Any") -> None:
        execute = loader.exec_module

        def execute_and_call(module: "ModuleType") -> None:
            execute(module)
            if module.__name__ == self._name and self._pending:
                del loader.exec_module
                self._pending.pop()()

        loader.exec_module = execute_and_call


def after_import(name: str, callback: "Callable[[], object]") -> None:
    """Call `callback` once the module has run, before its importer goes on, or now if it has."""
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _Waiter(name, callback))
