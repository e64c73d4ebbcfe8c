"""The way from a root to an object, as a person would write it. No user code runs here."""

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

from pyarray._base.privacy import unless_redacted
from pyarray._cpython.collector import referents
from pyarray._probe.probe import variables

from .walk import Walk, frame_of, is_numpy, known_class, namespaces_of

_MAX_STEPS = 40
_MAX_KEY = 60
# Lists of lists of lists are common. What repeats more often than that is a recursive structure.
_LEAST_REPEATS, _LONGEST_UNIT = 4, 3
_WITH_CONTENTS: tuple[type, ...] = list, tuple, deque, dict, set, frozenset, memoryview
_WITH_CONTENTS += FunctionType, FrameType, GeneratorType, CoroutineType, AsyncGeneratorType
_ERRORS = BaseException, TracebackType


class Step(NamedTuple):
    key: str
    """The attribute, index or variable alone."""
    text: str
    """The same with its punctuation: `.weight`, `[3]` or ` -> handle() -> activations`."""
    pattern: str = ""
    """What stands for this step and its siblings, if it is one of many: `[*]`."""
    via: str = ""
    """What kind of holder the step leaves: one that people overlook, or how `mx.eval` sees it."""

    @property
    def general(self) -> str:
        return self.pattern or self.text


Path = tuple[Step, ...]

_GAP = Step("...", " ... ")


def class_name(cls: type) -> str:
    return str(vars(type)["__name__"].__get__(cls))


def type_name(obj: object) -> str:
    return class_name(type(obj))


def module_class() -> Any:
    return known_class("mlx.nn.layers.base", "Module")


def _attribute(name: str, via: str = "") -> Step:
    return Step(name, f".{name}", "", via)


def variable(code: CodeType, name: str, value: object, *, is_first: bool, via: str = "") -> Step:
    """Such as `main() -> pool`, or `Engine.loop() -> self`."""
    is_self = name == "self"
    function = code.co_qualname.rpartition("<locals>.")[2] if is_self else code.co_name
    text = f"{function}() -> {name}"
    return Step(type_name(value) if is_self else name, text if is_first else f" -> {text}", "", via)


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
    shown, general = unless_redacted((f"[{text}]", "" if is_field else "[*]"), ("[*]", "[*]"))
    return Step(key if type(key) is str else text, shown, general, "dict")


class _Layout(NamedTuple):
    """What a class says of its instances."""

    fields: tuple[str, ...]
    slots: list[tuple[str, Any]]
    has_contents: bool
    """Whether it can hold anything but its attributes."""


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
    """The best step to each thing that it holds, by id."""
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
            yield variable(frame.f_code, name, value, is_first=False, via="frame"), value
    elif cls is FunctionType:
        for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True):
            with suppress(ValueError):  # An empty cell.
                yield Step(name, f" -> {obj.__name__}() -> {name}"), cell.cell_contents
    elif is_numpy(obj):
        yield _attribute("base", "view"), vars(sys.modules["numpy"].ndarray)["base"].__get__(obj)
    elif cls is memoryview:
        with suppress(ValueError):  # Released.
            yield _attribute("obj", "view"), obj.obj
    elif issubclass(cls, set | frozenset):
        yield from ((Step("member", "{...}", "{*}"), value) for value in referents(obj))
    elif issubclass(cls, dict):
        is_module = issubclass(cls, module_class())
        for key, value in list(dict.items(obj)):
            is_field = is_module and type(key) is str
            yield _attribute(key, "module") if is_field else _item(key), value
        yield from ((Step("key", "{key}", "{*}"), key) for key in list(dict.keys(obj)))
    for base in (list, tuple, deque):
        if issubclass(cls, base):
            via = "deque" if base is deque else ""
            for i, value in enumerate(list(base.__iter__(obj))):
                yield (
                    _attribute(fields[i])
                    if i < len(fields)
                    else Step(str(i), f"[{i}]", "[*]", via),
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

    def name_root(self, root: object, name: str | Path | None) -> None:
        path = (Step(name, name),) if name and isinstance(name, str) else name
        self._paths.setdefault(id(root), path or ())

    def to(self, target: object) -> Path:
        unnamed, obj = [], target
        while id(obj) not in self._paths:
            unnamed.append(obj)
            obj = self._parents[id(obj)]
        for obj in reversed(unnamed):
            path = self.through(parent := self._parents[id(obj)], obj)
            if path is self._paths[id(parent)]:
                self._nameless.add(id(obj))
            if len(path) > _MAX_STEPS:
                path = (*path[: _MAX_STEPS // 2], _GAP, *path[-_MAX_STEPS // 4 :])
            self._paths[id(obj)] = path
        return self._paths[id(target)]

    def through(self, parent: object, obj: object) -> Path:
        """The path to `obj` by way of `parent`, which `to` has already named."""
        # The owner of a name can be three links up: function, closure tuple, cell.
        owners = [parent]
        while len(owners) < 3 and (owner := self._parents[id(owners[-1])]) is not None:
            owners.append(owner)
        for owner in reversed(owners):
            if (exits := self._exits.get(id(owner))) is None:
                exits = self._exits[id(owner)] = _exits(owner, self._layout_of(type(owner)))
            if step := exits.get(id(obj)):
                path = self._paths[id(owner)]
                if id(owner) in self._nameless and step.text.startswith((".", "[")):
                    path = (*path, Step(type_name(owner), f" -> {type_name(owner)}"))
                return (*path, _crossing(step, owners))
        if issubclass(type(obj), known_class("asyncio", "Task")):
            # The way through an event loop changes at each of its turns.
            return (Step("task", "task *", "", "task"),)
        return self._paths[id(parent)]

    def _layout_of(self, cls: type) -> _Layout:
        return self._layouts.get(id(cls)) or self._layouts.setdefault(id(cls), _layout(cls))


def _crossing(step: Step, owners: list[object]) -> Step:
    for cls in map(type, owners):
        if issubclass(cls, _ERRORS):
            return step._replace(via="exception")
        if step.pattern and issubclass(cls, threading.local):
            return step._replace(via="thread")
    return step


def dotted(path: Path) -> str:
    return ".".join(step.key for step in path)


def spelled(path: Path) -> str:
    return "".join(step.text for step in path)


def brief(path: Path) -> Path:
    """From its variable on, with no thread or function before that."""
    first, *rest = path[1:] if path[0].via in ("thread", "task") and path[1:] else path
    return (Step(first.key, first.key), *rest)


def pattern(path: Path) -> str:
    """What stands for this path and its siblings."""
    return "".join(step.general for step in path)


def folded(path: Path) -> Path:
    """The path with each long repetition as one step, so that it is the same at any depth."""
    if len(path) <= _LEAST_REPEATS:
        return path
    whole = [step for step in path if step is not _GAP]
    patterns = [step.general for step in whole]
    steps, start = [], 0
    while start < len(whole):
        unit, end = _repetition(patterns, start)
        step = whole[end - 1]
        if unit:
            step = _fold(step, "".join(patterns[start : start + unit]))
        steps.append(step)
        start = end
    return tuple(steps) if len(steps) < len(whole) else path


def _fold(last: Step, unit: str) -> Step:
    text = f"{unit}...{unit.removeprefix('.')}"
    return Step(last.key, text, text, last.via)


def _repetition(patterns: list[str], start: int) -> tuple[int, int]:
    """The length of the unit that repeats from here, or 0, and where that ends."""
    for unit in range(1, _LONGEST_UNIT + 1):
        first, end = patterns[start : start + unit], start + unit
        while patterns[end : end + unit] == first:
            end += unit
        if end - start >= unit * _LEAST_REPEATS:
            return unit, end
    return 0, start + 1
