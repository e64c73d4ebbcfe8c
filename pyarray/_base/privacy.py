"""Leaving out text that may be secret, for `pyarray run --redact`.

Such text passes through `unless_redacted` as it is read from the program, so that no report, file,
log or error can have it.

That is dict keys, which can be prompts or API keys, the names of arrays, which `track` makes of
keys, and source lines.
"""

from typing import TypeVar

T = TypeVar("T")

_is_redacting = False


def redact() -> None:
    """Leave text that may be secret out of everything, for the rest of the process."""
    global _is_redacting
    _is_redacting = True


def unless_redacted(secret: T, instead: T) -> T:
    return instead if _is_redacting else secret
