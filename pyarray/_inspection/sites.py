"""Where arrays are made, from the calls that the probe recorded."""

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import CodeType
from typing import NamedTuple

import mlx.core as mx

from pyarray._base.sources import cite, is_plumbing, is_users
from pyarray._cpython import frames
from pyarray._probe import probe
from pyarray._records.sample import Request

from .stacks import Calls, Stacks

_MOST_REQUESTS = 32


class Site(NamedTuple):
    """Where something was made. Each line is written as `file:line`."""

    line: str | None = None
    """The innermost line that is neither pyarray's nor the standard library's."""
    users_line: str | None = None
    """The innermost line of the user's own code that led there, which may be the same."""

    @property
    def in_library(self) -> bool:
        """Whether no line of the user's own code led to this site."""
        return bool(self.line and not self.users_line)

    @property
    def text(self) -> str | None:
        if self.users_line in (None, self.line):
            return self.line
        return f"{self.line}, called from {self.users_line}"


def start_recording(
    token: Hashable,
    callback: Callable[[bool], int | None] | None,
    cleared: Callable[[bool], None] | None = None,
) -> None:
    """Have the probe note stacks and uses, until `probe.unwatch(token)`."""
    probe.make_ready()
    probe.watch(token, recording=True)
    for array in probe.instances(mx.array):
        probe.remember(array)
    probe.watch(token, recording=True, callback=callback, cleared=cleared)


def _lines_to_cite(calls: Iterable[tuple[CodeType, int]]) -> list[tuple[str, int]]:
    """Return the file and number of each line of the calls' `Site`, as far as it has them."""
    lines: list[tuple[str, int]] = []
    for code, line in calls:
        if not is_plumbing(file := code.co_filename):
            lines = lines or [(file, line)]
            if is_users(file):
                return [*lines, (file, line)]
    return lines


def site_of_calls(calls: Iterable[tuple[CodeType, int]]) -> Site:
    return Site(*(cite(*line) for line in _lines_to_cite(calls)))


def _running_calls() -> Iterator[tuple[CodeType, int]]:
    return ((frame.f_code, frame.f_lineno) for frame in frames.stack(sys._getframe(1)))


def running_site() -> str | None:
    return site_of_calls(_running_calls()).text


def running_lines() -> Hashable:
    """Return a value that stands for `running_site`, and takes far less time."""
    return tuple(_lines_to_cite(_running_calls()))


def site_of_stack(stack: probe.Stack | None) -> Site:
    return site_of_calls(stack.calls) if stack else Site()


def requests(births: list[tuple[int, Calls]], stacks: Stacks) -> list[Request]:
    """Return the largest array that each line made, in the order that the lines first ran."""
    by_stack: dict[tuple[tuple[int, int], ...], tuple[int, Calls]] = {}
    for size, calls in births:
        key = tuple([(id(code), line) for code, line in calls])
        if size > by_stack.get(key, (0,))[0]:
            by_stack[key] = size, calls
    largest: dict[Site, tuple[int, Calls]] = {}
    for size, calls in by_stack.values():
        site = site_of_calls(calls)
        if size > largest.get(site, (0,))[0]:
            largest[site] = size, calls
    wanted = sorted(largest, key=lambda site: -largest[site][0])[:_MOST_REQUESTS]
    return [
        Request(site.text, size, site.in_library, stacks.number(calls))
        for site, (size, calls) in largest.items()
        if site.text and site in wanted
    ]
