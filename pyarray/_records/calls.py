"""The calls in the stacks that made arrays, which other records cite by number."""

from collections.abc import Iterator
from dataclasses import dataclass

from pyarray._base.markup import Html, tag

Shares = list[tuple[int, ...]]
"""Pairs of a call's number and the bytes that were made there."""
NO_STACK = 0


@dataclass(slots=True)
class Call:
    number: int
    caller: int
    function: str
    site: str
    source: str
    in_library: bool

    def text(self) -> Iterator[str]:
        yield f"{self.site} in {self.function}"

    def html(self) -> Html:
        where = tag("div.pa-name.pa-note", *self.text())
        source = tag("code.pa-name", self.source) if self.source else None
        return tag("div.pa-call" if self.in_library else "div.pa-call.pa-users", where, source)


def chain(calls: dict[int, Call], number: int | None) -> list[Call]:
    """Return the call and its callers, outermost first. A file may lack some."""
    found: list[Call] = []
    while (call := calls.get(number or NO_STACK)) and (not found or call.number < found[-1].number):
        found.append(call)
        number = call.caller
    return found[::-1]
