"""Fitting lines of text to the terminal, so that columns stay columns."""

import re
import shutil
import textwrap

_GAP = re.compile(r"^ +|  +")
_UNBROKEN = re.compile(
    r"\d (?:B|[KMGT]iB)\b"  # A size.
    r"|\w\([^()]{1,40}\)|`[^`]{1,40}`"  # Code that is short enough to copy.
    r'|pyarray run --(?:fit|chunk|offload) --budget "[^"]+"'
    r"|called from|made at|owned by no array|perhaps in flight"
)
# Users' text has been made printable, so it has none of these.
_GLUE = "\0"
# In fewer columns than this, wrapping makes nothing easier to read.
_NARROWEST = 40


def terminal_width(otherwise: int = 80) -> int:
    return max(_NARROWEST, shutil.get_terminal_size((otherwise, 24)).columns)


def wrapped(*lines: str, width: int | None = None) -> str:
    """Join the lines. A line that is too long continues under the start of its last column."""
    width = width or terminal_width()
    return "\n".join(_wrapped_line(line, width) for line in "\n".join(lines).split("\n"))


def _wrapped_line(line: str, width: int) -> str:
    if len(line) <= width:
        return line
    start = max((gap.end() for gap in _GAP.finditer(line, 0, width * 2 // 3)), default=0)
    text = _UNBROKEN.sub(_glued, line[start:])
    parts = textwrap.wrap(text, width - start, break_long_words=False, break_on_hyphens=False)
    return line[:start] + f"\n{' ' * start}".join(parts).replace(_GLUE, " ")


def _glued(match: re.Match[str]) -> str:
    return match[0].replace(" ", _GLUE)


def shortened(text: str, most: int) -> str:
    """Return the text without its middle if it is too long, since both ends of a path matter."""
    if len(text) <= most:
        return text
    head = (most - 3) // 2
    return f"{text[:head]}...{text[head + 3 - most :]}"
