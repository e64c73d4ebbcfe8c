"""A copy of a record with no dict keys, names of arrays or source lines, for one file to share.

`pyarray run --redact` needs none of this: under `_base/privacy.py`, no record has them at all.
"""

import dataclasses
import re
from typing import Any, TypeVar

T = TypeVar("T")

# What `paths.py` writes for an item: brackets around literals, which may have brackets in them.
_ITEM = re.compile(r"""\[(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\]'"])*\]""")
_HAVE_PATHS = {"path", "holder", "module", "advice"}
# `track` makes a name of keys, with nothing to tell them from attributes.
_EMPTIED = {"source": "", "name": None}


def redacted(record: T) -> T:
    """A copy of a record, or of a list of them."""
    return _redacted(record, "")  # type: ignore[no-any-return]


def _redacted(value: Any, name: str) -> Any:
    if name in _EMPTIED:
        return _EMPTIED[name]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        return dataclasses.replace(value, **{n: _redacted(getattr(value, n), n) for n in names})
    if isinstance(value, list | tuple):
        return type(value)(_redacted(item, name) for item in value)
    return _ITEM.sub("[*]", value) if name in _HAVE_PATHS and isinstance(value, str) else value
