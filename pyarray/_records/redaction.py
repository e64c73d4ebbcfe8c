"""A copy of a record with no dict keys, names of arrays or source lines, for one file to share.

`pyarray run --redact` needs none of this: under `_base/privacy.py`, no record has them at all.
"""

import dataclasses
from typing import Any, TypeVar, cast

from pyarray._base.paths import Path, without_keys

T = TypeVar("T")

# `track` makes a name of keys, with nothing to tell them from attributes.
_EMPTIED = {"source": "", "name": None}


def redacted(record: T) -> T:
    """Return a redacted copy of a record, or of a list of records."""
    value: Any = record
    if isinstance(value, list):
        value = list(map(redacted, value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        # A record spells the text of its holder, module or advice again, from the redacted path.
        given = (field for field in dataclasses.fields(value) if field.init)
        value = dataclasses.replace(value, **{f.name: _redacted_field(value, f) for f in given})
    return cast(T, value)


def _redacted_field(record: object, field: dataclasses.Field[Any]) -> object:
    if field.name in _EMPTIED:
        return _EMPTIED[field.name]
    value = getattr(record, field.name)
    return without_keys(value) if field.type is Path else redacted(value)
