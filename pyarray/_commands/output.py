"""What the commands print and write."""

import os
import sys
from contextlib import suppress
from typing import Any

from pyarray._base.errors import BadValueError
from pyarray._records import storage


def render(result: Any, as_json: bool, in_full: bool = False, kind: str = "report") -> str:
    if not as_json:
        return str(result._text(in_full=in_full))
    public = {key: value for key, value in vars(result).items() if not key.startswith("_")}
    return storage.dumps(storage.header(kind) | public, for_file=False)


def refuse_to_overwrite(inputs: list[str], output: str | None, new: str, old: str) -> None:
    if output and os.path.exists(output) and any(os.path.samefile(output, i) for i in inputs):
        raise BadValueError(f"The {new} would overwrite the {old}. Choose another -o FILE.")


def write_aside(text: str) -> None:
    """Write to stderr, ignoring failure.

    A process that began with no stderr gets nothing, since its descriptor 2 is some other file.
    """
    if sys.__stderr__ is not None:
        with suppress(OSError), open(2, "w", errors="backslashreplace", closefd=False) as stderr:
            stderr.write(text)
