"""The stacks that made a recording's arrays, as a tree of numbered calls with their source."""

import linecache
import tokenize
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from types import CodeType

from pyarray._base.privacy import unless_redacted
from pyarray._base.sources import cite, is_command, is_ours, is_users
from pyarray._cpython.locking import lock
from pyarray._probe import probe
from pyarray._records.calls import NO_STACK, Call, Shares

Calls = list[tuple[CodeType, int]]
"""The code and line of each call, innermost first, as the probe gives them."""

# These bound what a program that generates code, or recurses to many depths, adds to a recording.
_MOST_CALLS, _MOST_SHARES, _MOST_SOURCE = 20_000, 200, 200


class Stacks:
    """Gives each call in a stack a number, by which records refer to it."""

    def __init__(self) -> None:
        self.calls: dict[int, Call] = {}
        self._by_place: dict[tuple[int, str, str, int], int] = {}
        self._by_key: dict[int, tuple[int, probe.Stack]] = {}

    def number(self, calls: Calls) -> int:
        number = NO_STACK
        with lock:
            for code, line in _worth_showing(calls):
                place = number, code.co_filename, code.co_qualname, line
                if place not in self._by_place:
                    if len(self.calls) == _MOST_CALLS:
                        return NO_STACK
                    self._by_place[place] = self._add(*place)
                number = self._by_place[place]
        return number

    def _add(self, caller: int, file: str, function: str, line: int) -> int:
        number, site = len(self.calls) + 1, cite(file, line)
        source = unless_redacted(_source(file, line).strip()[:_MOST_SOURCE], "")
        self.calls[number] = Call(number, caller, function, site, source, not is_users(file))
        return number

    def number_of(self, stack: probe.Stack | None) -> int:
        if stack is None:
            return NO_STACK
        if not (known := self._by_key.get(key := stack.key)):
            if len(self._by_key) >= _MOST_CALLS:
                self._by_key.clear()
            known = self._by_key[key] = self.number(stack.calls), stack
        return known[0]

    def shares(self, made: Iterable[tuple[probe.Stack | None, int]]) -> Shares:
        """Return the bytes made by each stack. All but the largest few go under no stack."""
        sizes = Counter[int]()
        for stack, size in made:
            if size:
                sizes[self.number_of(stack)] += size
        for number, _ in sizes.most_common()[_MOST_SHARES:]:
            size = sizes.pop(number)
            sizes[NO_STACK] += size
        return list(sizes.items())


def _source(file: str, line: int) -> str:
    """Return a line of source.

    `linecache` is used only for a notebook's cells: for a file it imports from the program's path.
    """
    if file in linecache.cache or file.startswith("<"):
        return linecache.getline(file, line)
    with suppress(OSError, SyntaxError, UnicodeError), tokenize.open(file) as text:
        return next(islice(text, max(0, line - 1), None), "")
    return ""


def _worth_showing(calls: Calls) -> Calls:
    """Return the calls outermost first, without pyarray's own or a launcher's."""
    kept = [(code, line) for code, line in reversed(calls) if not _is_launcher(code.co_filename)]
    first = next((i for i, (code, _) in enumerate(kept) if is_users(code.co_filename)), 0)
    return kept[first:]


def _is_launcher(file: str) -> bool:
    return is_ours(file) or is_command(file) or file.startswith("<frozen ")
