"""Constructors that never change a value silently."""

from __future__ import annotations

import numbers
from typing import TYPE_CHECKING, Any

from pyarray._base.errors import BadTypeError
from pyarray._cpython.frames import call_site
from pyarray._probe import probe

from . import freed
from .array import Array, named
from .placeholder import no_data
from .wrappers import freed_class

# `convert` imports NumPy, so it is imported only once there is data to convert.
if TYPE_CHECKING:
    import numpy as np

    from .convert import DtypeLike, ShapeLike


def from_value(
    value: complex | np.generic, dtype: DtypeLike | None = None, *, name: str | None = None
) -> Array:
    """Return a 0-d array: by default bool, int32 (int64 where needed), float32 or complex64."""
    if not isinstance(value, numbers.Number | str) and getattr(value, "ndim", None) != 0:
        raise BadTypeError(
            f"from_value takes one number, not a {type(value).__name__}. For several, use "
            "from_values."
        )
    return Array(value, dtype, name=name)


def from_values(
    values: Any,
    shape: ShapeLike | None = None,
    dtype: DtypeLike | None = None,
    *,
    name: str | None = None,
) -> Array:
    """Return an array from a sequence, an iterable or a typed buffer.

    One size in `shape` may be -1.
    """
    from .convert import convert, is_dtype

    if is_dtype(shape):
        raise BadTypeError(
            f"The second argument of from_values is the shape, and {shape!r} is a dtype. Write "
            "from_values(values, dtype=...)."
        )
    return named(convert(values, dtype, shape), name)


def declare(shape: ShapeLike, dtype: DtypeLike, *, name: str | None = None) -> Array:
    """Return an array with a shape and a dtype but no data, until `set` gives it some."""
    from .convert import to_dtype, to_shape

    array = named(no_data(to_shape(shape), to_dtype(dtype)), name)
    event = f"was declared at {call_site()} and has no data yet"
    freed.causes[id(array)] = freed.Cause(event, "Give it data with set() first.")
    probe.set_class(array, freed_class(Array))
    return array
