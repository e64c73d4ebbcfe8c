"""Bringing files from earlier releases up to date. No other code knows how they differed.

Those files lack some keys, and have paths, sites and advice only as text.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from pyarray._base.paths import Path, Step, StepKind, spelled

from . import storage
from .advice import OR, AdviceKind
from .array import HeldArray
from .budgets import BudgetUse
from .peak import Fitted, Peak, Temporary
from .sample import MOST_STEPS, NO_CACHE_LIMIT, Compiled, Memory, Occasion, Row, Sample
from .sums import Holder, Idle

Json = dict[str, Any]

_IF_MISSING: dict[type, Json] = {
    Memory: {"in_flight_bytes": 0},
    Row: {"spare_bytes": 0, "slices": 0},
    BudgetUse: {"offload": False},
    Fitted: {"cuts": []},
    Idle: {"fix": ""},
    Sample: {"occasion": Occasion.CLOCK.value, "in_flight": False, "requests": []}
    | {"ticks": 0, "evaluations": 0, "lost_captures": 0, "cache_limit": NO_CACHE_LIMIT},
}
_ADVICE_STARTS = {"pyarray run": AdviceKind.COMMAND, "load the weights": AdviceKind.SMALLER_WEIGHTS}

_KEY = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[^\]'"])*+"""
_VARIABLE = r"(?P<function>[\w<>.]{1,200})\(\) -> (?P<name>\w+)"
_FIRST_STEPS = {
    StepKind.CYCLE: re.compile(r"<cycle>(?: -> (?P<name>\w++)(?!\())?"),
    StepKind.GRAPH: re.compile(r"<pending graph>(?:, inputs made at (?P<name>.+))?"),
    StepKind.VARIABLE: re.compile(_VARIABLE),
    StepKind.UNNAMED: re.compile(r"<(?P<name>[^>]+)>"),
    StepKind.THREAD: re.compile(r"thread (?P<name>\*|'[^']*')"),
    StepKind.TASK: re.compile(r"task (?P<name>\*)"),
    StepKind.FUNCTION: re.compile(r"(?P<name>[\w<>]+)\(\)$"),
    StepKind.NAME: re.compile(r"(?P<name>\w+)"),
}
_LATER_STEPS = {
    StepKind.VARIABLE: re.compile(f" -> {_VARIABLE}"),
    StepKind.OBJECT: re.compile(r" -> (?P<name>\w+)"),
    StepKind.ATTRIBUTE: re.compile(r"\.(?P<name>[^.\[{ ]+)"),
    StepKind.ITEM: re.compile(rf"\[(?P<name>{_KEY})\]"),
    StepKind.MEMBER: re.compile(r"\{(?P<name>\*|key|\.\.\.)\}"),
    StepKind.GAP: re.compile(r" \.\.\. "),
}
_BETWEEN_STEPS = re.compile(r"[.\[{ ]|$")
# A longer text is not searched for a known path or a repetition.
_LONGEST_SEARCHED = 2000


class Upgrader:
    """Upgrades each record of one file. Pass `upgrade` to `storage.build`, rows first."""

    def __init__(self) -> None:
        self._known: dict[str, Path] = {}
        """The paths in the rows so far, and their beginnings, by their text."""

    def upgrade(self, cls: type, data: Json) -> Json:
        data = _IF_MISSING[cls] | data if cls in _IF_MISSING else data
        if cls is Peak and "alternatives" not in data:
            return data | {"alternatives": _alternatives(data.get("advice"))}
        if "steps" in data:
            return data
        if cls is Row:
            return data | self._row(storage.build(_TextOfRow, data))
        if issubclass(cls, Holder | HeldArray | Compiled):
            return data | {"steps": self._path(storage.build(_TextOfHolder, data).holder)}
        if issubclass(cls, Temporary):
            return data | {"steps": self._path(storage.build(_TextOfModule, data).module or "")}
        return data

    def _row(self, row: "_TextOfRow") -> Json:
        if (path := self._known.get("".join(row.path))) is None or len(path) != len(row.path):
            path = tuple(_one_step(text, is_first=not i) for i, text in enumerate(row.path))
            ends = range(1, min(len(path), MOST_STEPS) + 1)
            self._known |= {spelled(path[:end]): path[:end] for end in ends}
        users_line = row.site and row.site.rpartition(", called from ")[2]
        return {"steps": list(path), "users_line": users_line}

    def _path(self, text: str) -> list[Step]:
        """Split a holder's text into steps. A start such as `sys.last_exc` is known from a row."""
        ends = [between.start() for between in _BETWEEN_STEPS.finditer(text[:_LONGEST_SEARCHED])]
        end = next((end for end in reversed(ends) if text[:end] in self._known), 0)
        return [*self._known.get(text[:end], ()), *_steps(text[end:], is_first=not end)]


@dataclass
class _TextOfRow:
    path: list[str]
    site: str | None


@dataclass
class _TextOfHolder:
    holder: str


@dataclass
class _TextOfModule:
    module: str | None


def _steps(text: str, *, is_first: bool) -> list[Step]:
    """Split text into steps. What follows the last that can be told stays as it is written."""
    steps, start = list[Step](), 0
    while start < len(text):
        patterns = _FIRST_STEPS if is_first and not steps else _LATER_STEPS
        matches = ((kind, pattern.match(text, start)) for kind, pattern in patterns.items())
        kind, found = next((pair for pair in matches if pair[1]), (StepKind.NAME, None))
        if not found:
            return [*steps, Step(StepKind.NAME, text[start:])]
        parts = found.groupdict("")
        steps.append(Step(kind, parts.get("name", ""), parts.get("function", "")))
        start = found.end()
    return steps


def _one_step(text: str, *, is_first: bool) -> Step:
    if len(steps := _steps(text, is_first=is_first)) == 1:
        return steps[0]
    # A repetition is its unit, three dots, and the unit again without any dot at its start.
    unit = text[: (len(text) - 2) // 2]
    repeat = Step(StepKind.REPEAT, unit=tuple(_steps(unit, is_first=False)))
    return repeat if repeat.text == text else Step(StepKind.NAME, text)


def _alternatives(advice: object) -> list[Json] | None:
    if not isinstance(advice, str):
        return None
    pieces = []
    for text in advice.split(OR):
        kinds = (kind for start, kind in _ADVICE_STARTS.items() if text.startswith(start))
        kind = next(kinds, AdviceKind.OTHER)
        pieces.append({"kind": kind.value, "start": text, "steps": [], "end": ""})
    return pieces


@dataclass
class _Clock:
    seconds: float
    ticks: int | None


def ticks_of(sample: object) -> int:
    """Return the time in a sample's JSON. Version 1 has no ticks, so its microseconds stand in."""
    clock = storage.build(_Clock, sample)
    return round(clock.seconds * 1e6) if clock.ticks is None else clock.ticks


@dataclass
class _Activity:
    """What version 1 says of the time since the sample before."""

    worked: bool
    released: bool


def from_version_1(samples: list[Sample], their_json: Iterable[object]) -> list[Sample]:
    """Return the samples up to where the program began to let go, and then one for its end.

    Version 1 sampled by the clock, also while the program was idle and while it exited.
    """
    activity = [storage.build(_Activity, data) for data in their_json]
    active = [sample.totals.active_bytes for sample in samples]
    last = max((i for i, since in enumerate(activity) if since.worked), default=0)
    end = last if last and activity[last].released and active[last] < active[last - 1] else last + 1
    while end < len(samples) and active[end] >= active[end - 1]:
        end += 1
    for idle in samples[last + 1 : end]:
        idle.ticks = samples[last].ticks  # Nothing can grow then, so that time is no plateau.
    # It did not count lost captures, and blamed them for any buffers that grew beside the traces.
    for index, sample in enumerate(samples):
        sample.lost_captures = 2 * index
    return [*samples[:end], replace(samples[-1], occasion=Occasion.END)]
