"""The way from a variable to an object, as a tuple of steps. `spelled` turns one into text."""

import enum
from collections.abc import Callable
from typing import NamedTuple

ANY = "*"
"""The name in a step that stands for all of its siblings, as in `layers[*]`."""

# Lists of lists of lists are common. What repeats more often than that is a recursive structure.
_LEAST_REPEATS, _LONGEST_UNIT = 4, 3


class StepKind(enum.StrEnum):
    """The kinds of step in a path. `_SPELLINGS` shows how each is written."""

    NAME = enum.auto()
    VARIABLE = enum.auto()
    ATTRIBUTE = enum.auto()
    ITEM = enum.auto()
    MEMBER = enum.auto()
    OBJECT = enum.auto()
    THREAD = enum.auto()
    TASK = enum.auto()
    FUNCTION = enum.auto()
    UNNAMED = enum.auto()
    CYCLE = enum.auto()
    GRAPH = enum.auto()
    REPEAT = enum.auto()
    GAP = enum.auto()


class Via(enum.StrEnum):
    """The kind of holder that a step leaves: one that people overlook, or how `mx.eval` sees it."""

    PLAIN = ""
    MODULE = enum.auto()
    DICT = enum.auto()
    DEQUE = enum.auto()
    FRAME = enum.auto()
    VIEW = enum.auto()
    EXCEPTION = enum.auto()
    THREAD = enum.auto()
    TASK = enum.auto()
    HISTORY = enum.auto()
    CYCLE = enum.auto()
    UNKNOWN = enum.auto()


class Step(NamedTuple):
    """One link in a path. The last three fields matter only while naming, and are not stored."""

    kind: StepKind
    name: str = ""
    """The attribute, variable or class, or the index or key as Python would write it."""
    function: str = ""
    """The function that a variable belongs to."""
    unit: "tuple[Step, ...]" = ()
    """The steps that a `REPEAT` stands for, any number of times."""
    via: Via = Via.PLAIN
    is_one_of_many: bool = False
    """Whether reports join this step with its siblings, as they do an index but not a field."""
    key: str | None = None
    """What `track` calls this step in an array's name, if that is not `name`."""

    @property
    def text(self) -> str:
        """The step with the punctuation that it has in the middle of a path."""
        return _SPELLINGS[self.kind](self)

    @property
    def pattern(self) -> tuple[object, ...]:
        """A value that this step shares with its siblings, and with no other step."""
        return self.kind, self.is_one_of_many or self.name, self.function, self.unit

    @property
    def stands_for_many(self) -> bool:
        return self.name == ANY or any(step.name == ANY for step in self.unit)


Path = tuple[Step, ...]

GAP = Step(StepKind.GAP)
ANY_ITEM = Step(StepKind.ITEM, ANY)
_ARROW = " -> "


def _repeated(step: Step) -> str:
    unit = "".join(each.text for each in step.unit)
    return f"{unit}...{unit.removeprefix('.')}"


_SPELLINGS: dict[StepKind, Callable[[Step], str]] = {
    StepKind.NAME: lambda step: step.name,  # A global such as `model`, or another start of a path.
    StepKind.VARIABLE: lambda step: f"{_ARROW}{step.function}(){_ARROW}{step.name}",
    StepKind.ATTRIBUTE: lambda step: f".{step.name}",
    StepKind.ITEM: lambda step: f"[{step.name}]",
    StepKind.MEMBER: lambda step: f"{{{step.name}}}",  # Of a set, or a dict's key.
    StepKind.OBJECT: lambda step: f"{_ARROW}{step.name}",  # One to which no attribute leads.
    StepKind.THREAD: lambda step: f"thread {step.name}",
    StepKind.TASK: lambda step: f"task {step.name}",
    StepKind.FUNCTION: lambda step: f"{step.name}()",  # A compiled one with no known holder.
    StepKind.UNNAMED: lambda step: f"<{step.name}>",
    StepKind.CYCLE: lambda step: "<cycle>" + (step.name and f"{_ARROW}{step.name}"),
    StepKind.GRAPH: lambda step: (
        "<pending graph>" + (step.name and f", inputs made at {step.name}")
    ),
    StepKind.REPEAT: _repeated,  # `.parent...parent`
    StepKind.GAP: lambda step: " ... ",  # The middle of a very long path.
}


def root(name: str, via: Via = Via.PLAIN, kind: StepKind = StepKind.NAME) -> Path:
    """Return a path of one step, from which others can start."""
    return (Step(kind, name, via=via),)


def unnamed(description: str, via: Via = Via.PLAIN) -> Path:
    """Return the start of a path for something that no variable leads to."""
    return root(description, via, StepKind.UNNAMED)


def texts(path: Path) -> list[str]:
    """Return each step as it is written in this path."""
    found = [_SPELLINGS[step.kind](step) for step in path]
    if found and path[0].function:
        found[0] = found[0].removeprefix(_ARROW)
    return found


def spelled(path: Path) -> str:
    """Return the path as a person would write it, such as `main() -> pool.engines['large']`."""
    return "".join(texts(path))


def dotted(path: Path) -> str:
    """Return the name that `track` gives the array at this path, such as `layers.0.weight`."""
    return ".".join(step.name if step.key is None else step.key for step in path)


def brief(path: Path) -> Path:
    """Return the path from its variable on, with no thread or function before that."""
    first, *rest = path[1:] if path[0].via in (Via.THREAD, Via.TASK) and path[1:] else path
    return (*root(dotted((first,))), *rest) if first.function else (first, *rest)


def general(path: Path) -> Path:
    """Return the path that stands for this one and its siblings, such as `layers[*].weight`."""
    return tuple(
        Step(step.kind, ANY if step.is_one_of_many else step.name, step.function, step.unit)
        for step in path
    )


def without_keys(path: Path) -> Path:
    """Return the path with `[*]` for every index and key, since a key can be a secret."""
    return tuple(
        ANY_ITEM if step.kind is StepKind.ITEM else step._replace(unit=without_keys(step.unit))
        for step in path
    )


def is_within(path: Path, outer: Path) -> bool:
    return path[: len(outer)] == outer


def are_related(one: Path, other: Path) -> bool:
    """Whether the two paths are the same, or one leads through the other."""
    return is_within(one, other) or is_within(other, one)


def folded(path: Path) -> Path:
    """Return the path with each long repetition as one step, so that its depth does not matter."""
    if len(path) <= _LEAST_REPEATS:
        return path
    whole = [step for step in path if step is not GAP]
    patterns = [step.pattern for step in whole]
    steps, start = whole[:1], 1
    while start < len(whole):
        length, end = _repetition(patterns, start)
        step = whole[end - 1]
        if length:
            unit = general(tuple(whole[start : start + length]))
            step = Step(StepKind.REPEAT, unit=unit, via=step.via)
        steps.append(step)
        start = end
    return tuple(steps) if len(steps) < len(whole) else path


def _repetition(patterns: list[tuple[object, ...]], start: int) -> tuple[int, int]:
    """Return the length of the unit that repeats from `start`, or 0, and where the repeats end."""
    for length in range(1, _LONGEST_UNIT + 1):
        first, end = patterns[start : start + length], start + length
        while patterns[end : end + length] == first:
            end += length
        if end - start >= length * _LEAST_REPEATS:
            return length, end
    return 0, start + 1
