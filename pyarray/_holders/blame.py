"""The holder to name in an error: the one that the user would look for in their own code."""

import sys
from collections.abc import Iterator
from itertools import islice
from types import FrameType
from typing import Any

from pyarray._base.notebook import is_history, looped_names, shell
from pyarray._base.sources import is_plumbing, is_users
from pyarray._cpython.frames import loop_variables, package_of, stack
from pyarray._native import probe

from .paths import Path, Paths, spelled, type_name
from .walk import Walk

Named = list[tuple[str, object]]

# An error should come at once, even beside a data set.
_MAX_OBJECTS = 100_000
_HOSTS = ("IPython", "ipykernel")


def holder_of(target: object, first: Named) -> str | None:
    """The shortest way to `target` from the best roots that have one, or else a variable."""
    walk = Walk()
    paths = Paths(walk)
    walk.parents[id(shell())] = None  # It reaches everything, under names that nobody knows.
    for roots in (first, *_variables()):
        holders = [(name, obj) for name, obj in roots if obj is not target]
        for name, holder in holders:
            if id(holder) not in walk.parents:
                paths.name_root(holder, name)
        for obj in islice(walk.visit(holder for _, holder in holders), _MAX_OBJECTS):
            if obj is target:
                break
        path = spelled(paths.to(target)) if id(target) in walk.parents else None
        variable = next((name for name, obj in roots if obj is target), None)
        if path or variable:
            # A container says more than a variable does, but a closure or a frame says less.
            return variable if not path or (variable and " -> " in path) else path
    return None


def paths_to_modules(ids: set[int]) -> dict[int, Path]:
    """The way from a variable to each `nn.Module` that is still at one of these addresses."""
    walk, found = Walk(_held_unless_huge), dict[int, Path]()
    paths = Paths(walk)
    walk.parents[id(shell())] = None
    for roots in _variables() if ids else ():
        for name, holder in roots:
            if id(holder) not in walk.parents:
                paths.name_root(holder, name)
        for obj in islice(walk.visit(holder for _, holder in roots), _MAX_OBJECTS):
            if id(obj) in ids and issubclass(type(obj), dict):
                found[id(obj)] = paths.to(obj)
                if len(found) == len(ids):
                    return found
    return found


def _held_unless_huge(obj: object) -> list[Any]:
    """No model is kept in a vocabulary or a data set."""
    held = probe.held_by(obj)
    return held if len(held) < _MAX_OBJECTS // 20 else []


def _variables() -> Iterator[Named]:
    """The user's variables, then libraries'. Outermost first, since a callee's are only on loan."""
    frames = [f for f in stack(sys._getframe()) if not is_plumbing(f.f_code.co_filename)][::-1]
    users = [frame for frame in frames if is_users(frame.f_code.co_filename)]
    spaces = [frame.f_globals for frame in users] + list(map(probe.variables, users))
    looped = looped_names().union(*(loop_variables(frame.f_code) for frame in users))
    for named in map(_named, spaces):  # A loop's variable is one of many, and comes last.
        yield [(name, value) for name, value in named if name not in looped]
        yield [(name, value) for name, value in named if name in looped]
    # What called the user's code, such as a test runner, holds nothing of theirs.
    for frame in frames[frames.index(users[0]) :] if users else frames:
        if frame not in users and package_of(frame) not in _HOSTS:
            yield _named(_mentioned_globals(frame) | probe.variables(frame))


def _mentioned_globals(frame: FrameType) -> dict[str, Any]:
    return {name: frame.f_globals.get(name) for name in frame.f_code.co_names}


def _named(namespace: dict[str, Any]) -> Named:
    return [
        (type_name(value) if name == "self" else name, value)
        for name, value in list(namespace.items())
        if type(name) is str and name.isidentifier() and name[:2] != "__" and not is_history(name)
    ]
