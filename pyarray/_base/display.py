"""What a record shows, as lines that can be drawn as text or as HTML.

The HTML takes its colours from the page, so any theme of a notebook suits.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from .markup import Html, asset, tag
from .text import printable
from .wrapping import wrapped


class Line(Protocol):
    def text(self) -> Iterator[str]: ...
    def html(self) -> Html: ...


@dataclass
class Title:
    words: str
    kind: str = ""

    def text(self) -> Iterator[str]:
        yield f"{self.kind}  {self.words}" if self.kind else self.words

    def html(self) -> Html:
        return tag("div.pa-title", self.kind and tag("b.pa-kind", self.kind), " ", self.words)


@dataclass
class Note:
    words: str

    def text(self) -> Iterator[str]:
        yield self.words

    def html(self) -> Html:
        return tag("div.pa-note", self.words)


@dataclass
class Fact:
    label: str
    words: str

    def text(self) -> Iterator[str]:
        yield f"  {self.label:<7}  {self.words}"

    def html(self) -> Html:
        label, words = tag("span.pa-note", self.label), tag("span.pa-name", self.words)
        return tag("div.pa-fact", label, " ", words)


@dataclass
class Amount:
    size: str
    share: float
    """The length of the line's bar, from -1 to 1."""
    name: str
    note: str = ""
    what: str = ""
    """A column that text has before the name, and HTML does not."""

    def text(self) -> Iterator[str]:
        what = f"{self.what:>14}  " if self.what else ""
        yield f"  {self.size:>11}  {what}{self.name} {self.note}".rstrip(" ")

    def html(self, element: str = "div") -> Html:
        shape = "span.pa-bar.pa-fell" if self.share < 0 else "span.pa-bar"
        bar = tag("span.pa-track", tag(shape, style=f"width:{min(1, abs(self.share)):.1%}"))
        note = tag("span.pa-note", f"{self.what} {self.note}".strip())
        # The spaces keep the words apart where styles are dropped, as on GitHub.
        words = tag("span", tag("span.pa-name", self.name), " ", note)
        return tag(f"{element}.pa-row", tag("span.pa-size", self.size), bar, " ", words)


@dataclass
class Section:
    """A group of lines. In text, an empty line follows it."""

    lines: Sequence[Line]
    element: str = "div"

    def text(self) -> Iterator[str]:
        yield from (text for line in self.lines for text in line.text())
        yield ""

    def html(self) -> Html:
        return tag(self.element, *(line.html() for line in self.lines))


@dataclass
class Folded:
    """Lines that a click unfolds in HTML. Text has them only if they start unfolded."""

    summary: Amount | str
    lines: Sequence[Line]
    is_open: bool = False

    def text(self) -> Iterator[str]:
        if isinstance(self.summary, Amount):
            yield from self.summary.text()
        yield from (text for line in self.lines if self.is_open for text in line.text())

    def html(self) -> Html:
        summary = self.summary
        head = tag("summary", summary) if isinstance(summary, str) else summary.html("summary")
        opened = {"open": ""} if self.is_open else {}
        return tag("details", head, *(line.html() for line in self.lines), **opened)


def as_text(lines: Iterable[Line], heading: str = "") -> str:
    text = "\n".join(printable(text) for line in lines for text in line.text())
    return wrapped(heading + text).rstrip("\n")


def framed(*parts: Html) -> str:
    # The classes keep MathJax from reading a name with dollar signs as a formula.
    return str(tag("div.pyarray.tex2jax_ignore.mathjax_ignore", _style(), *parts))


@functools.cache
def _style() -> Html:
    return tag("style", asset(__package__, "display.css"))


class Shown:
    __slots__ = ()

    def _lines(self) -> Sequence[Line]:
        raise NotImplementedError

    def _text(self, *, in_full: bool = False) -> str:
        return as_text(self._lines())

    def __repr__(self) -> str:
        return self._text()

    def _repr_html_(self) -> str:
        return framed(*(line.html() for line in self._lines()))
