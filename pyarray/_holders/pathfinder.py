"""Finding the path to each object of a walk. No user code runs here."""

import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from string import digits
from types import (
    AsyncGeneratorType,
    CodeType,
    CoroutineType,
    FrameType,
    FunctionType,
    GeneratorType,
    GetSetDescriptorType,
    MemberDescriptorType,
    TracebackType,
)
from typing import Any, NamedTuple

from pyarray._base.paths import ANY, GAP, Path, Step, StepKind, Via, root
from pyarray._base.privacy import unless_redacted
from pyarray._cpython.collector import referents
from pyarray._probe.probe import variables

from .walk import Walk, frame_of, is_numpy, known_class, namespaces_of

_MAX_STEPS = 40
_MAX_KEY = 60
_WITH_CONTENTS: tuple[type, ...] = list, tuple, deque, dict, set, frozenset, memoryview
_WITH_CONTENTS += FunctionType, FrameType, GeneratorType, CoroutineType, AsyncGeneratorType
_ERRORS = BaseException, TracebackType
_PARTS = StepKind.ATTRIBUTE, StepKind.ITEM
_MEMBER = Step(StepKind.MEMBER, "...", is_one_of_many=True, key="member")
_KEY = Step(StepKind.MEMBER, "key", is_one_of_many=True)


def class_name(cls: type) -> str:
    return str(vars(type)["__name__"].__get__(cls))


def type_name(obj: object) -> str:
    return class_name(type(obj))


def module_class() -> Any:
    return known_class("mlx.nn.layers.base", "Module")


def _attribute(name: str, via: Via = Via.PLAIN) -> Step:
    return Step(StepKind.ATTRIBUTE, name, via=via)


def variable(code: CodeType, name: str, value: object, via: Via = Via.PLAIN) -> Step:
    """Return the step to a function's variable: `main() -> pool`, or `Engine.loop() -> self`."""
    if name != "self":
        return Step(StepKind.VARIABLE, name, code.co_name, via=via)
    method = code.co_qualname.rpartition("<locals>.")[2]
    return Step(StepKind.VARIABLE, name, method, via=via, key=type_name(value))


def _key_text(key: Any, depth: int = 0) -> str:
    cls = type(key)
    if cls is tuple and depth < 2:
        return f"({', '.join(_key_text(part, depth + 1) for part in key[:8])})"
    if cls is str or cls is bytes:
        return repr(key[:_MAX_KEY]) + ("..." if len(key) > _MAX_KEY else "")
    if key is None or cls is bool or cls is float or (cls is int and key.bit_length() < 200):
        return repr(key)
    return f"<{type_name(key)}>"


def _item(key: object) -> Step:
    text = _key_text(key)
    is_field = (
        type(key) is str and key.isidentifier() and len(key) < 32 and key.strip(digits) == key
    )
    name, is_one_of_many = unless_redacted((text, not is_field), (ANY, True))
    in_names = key if type(key) is str else text
    return Step(StepKind.ITEM, name, via=Via.DICT, is_one_of_many=is_one_of_many, key=in_names)


class _Layout(NamedTuple):
    """The fields and slots that a class gives its instances."""

    fields: tuple[str, ...]
    slots: list[tuple[str, Any]]
    has_contents: bool
    """Whether an instance can hold anything but its attributes."""


def _layout(cls: type) -> _Layout:
    namespaces = namespaces_of(cls)
    slots = [
        (name, slot)
        for namespace in namespaces
        for name, slot in list(namespace.items())
        if type(slot) is MemberDescriptorType
        or (type(slot) is GetSetDescriptorType and name == "__dict__")
    ]
    fields = next((n["_fields"] for n in namespaces if type(n.get("_fields")) is tuple), ())
    has_contents = issubclass(cls, (*_WITH_CONTENTS, known_class("numpy", "ndarray")))
    return _Layout(fields, slots, has_contents)


def _exits(obj: Any, layout: _Layout) -> dict[int, Step]:
    """Return the best step from `obj` to each object that it holds, by that object's id."""
    steps = list(_contents(obj, layout.fields)) if layout.has_contents else []
    for name, slot in layout.slots:
        try:
            if name == "__dict__":
                for key, value in list(slot.__get__(obj).items()):
                    steps.append((_attribute(key) if type(key) is str else _item(key), value))
            elif name != "tb_frame":
                steps.append((_attribute(name), slot.__get__(obj)))
        except AttributeError:  # An empty slot.
            pass
    return {id(value): step for step, value in reversed(steps)}


def _contents(obj: Any, fields: tuple[str, ...]) -> Iterator[tuple[Step, object]]:
    cls = type(obj)
    if frame := (obj if cls is FrameType else frame_of(obj)):
        for name, value in variables(frame).items():
            yield variable(frame.f_code, name, value, Via.FRAME), value
    elif cls is FunctionType:
        for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True):
            with suppress(ValueError):  # An empty cell.
                yield Step(StepKind.VARIABLE, name, obj.__name__), cell.cell_contents
    elif is_numpy(obj):
        yield _attribute("base", Via.VIEW), vars(sys.modules["numpy"].ndarray)["base"].__get__(obj)
    elif cls is memoryview:
        with suppress(ValueError):  # Released.
            yield _attribute("obj", Via.VIEW), obj.obj
    elif issubclass(cls, set | frozenset):
        yield from ((_MEMBER, value) for value in referents(obj))
    elif issubclass(cls, dict):
        is_module = issubclass(cls, module_class())
        for key, value in list(dict.items(obj)):
            is_field = is_module and type(key) is str
            yield _attribute(key, Via.MODULE) if is_field else _item(key), value
        yield from ((_KEY, key) for key in list(dict.keys(obj)))
    for base in (list, tuple, deque):
        if issubclass(cls, base):
            via = Via.DEQUE if base is deque else Via.PLAIN
            for i, value in enumerate(list(base.__iter__(obj))):
                yield (
                    _attribute(fields[i])
                    if i < len(fields)
                    else Step(StepKind.ITEM, str(i), via=via, is_one_of_many=True),
                    value,
                )


class Paths:
    """Names the objects of a walk.

    A link with no name of its own, such as a cell, adds no step. But what follows one must not pass
    for a part of the object before it, so that gets the name of its class first.
    """

    def __init__(self, walk: Walk) -> None:
        self._parents = walk.parents
        self._paths: dict[int, Path] = {}
        self._layouts: dict[int, _Layout] = {}
        self._exits: dict[int, dict[int, Step]] = {}
        self._nameless: set[int] = set()

    def name_root(self, obj: object, name: str | Path | None) -> None:
        path = root(name) if name and isinstance(name, str) else name
        self._paths.setdefault(id(obj), path or ())

    def to(self, target: object) -> Path:
        trail, obj = [], target
        while id(obj) not in self._paths:
            trail.append(obj)
            obj = self._parents[id(obj)]
        for obj in reversed(trail):
            path = self.through(parent := self._parents[id(obj)], obj)
            if path is self._paths[id(parent)]:
                self._nameless.add(id(obj))
            if len(path) > _MAX_STEPS:
                path = (*path[: _MAX_STEPS // 2], GAP, *path[-_MAX_STEPS // 4 :])
            self._paths[id(obj)] = path
        return self._paths[id(target)]

    def through(self, parent: object, obj: object) -> Path:
        """Return the path to `obj` by way of `parent`, which `to` has already named."""
        # The owner of a name can be three links up: function, closure tuple, cell.
        owners = [parent]
        while len(owners) < 3 and (owner := self._parents[id(owners[-1])]) is not None:
            owners.append(owner)
        for owner in reversed(owners):
            if (exits := self._exits.get(id(owner))) is None:
                exits = self._exits[id(owner)] = _exits(owner, self._layout_of(type(owner)))
            if step := exits.get(id(obj)):
                path = self._paths[id(owner)]
                if id(owner) in self._nameless and step.kind in _PARTS:
                    path = (*path, Step(StepKind.OBJECT, type_name(owner)))
                return (*path, _crossing(step, owners))
        if issubclass(type(obj), known_class("asyncio", "Task")):
            # The way through an event loop changes at each of its turns.
            return (Step(StepKind.TASK, ANY, via=Via.TASK, key="task"),)
        return self._paths[id(parent)]

    def _layout_of(self, cls: type) -> _Layout:
        return self._layouts.get(id(cls)) or self._layouts.setdefault(id(cls), _layout(cls))


def _crossing(step: Step, owners: list[object]) -> Step:
    for cls in map(type, owners):
        if issubclass(cls, _ERRORS):
            return step._replace(via=Via.EXCEPTION)
        if step.is_one_of_many and issubclass(cls, threading.local):
            return step._replace(via=Via.THREAD)
    return step
