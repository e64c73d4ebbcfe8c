"""`Array.set`, which is here because it replaces a buffer."""

from typing import Any

import mlx.core as mx

from pyarray._arrays import freed
from pyarray._arrays.array import Array
from pyarray._arrays.placeholder import WHOLE, in_transform
from pyarray._base.dtypes import dtype_name, stream_for
from pyarray._base.errors import BadValueError, InUseError
from pyarray._native import probe

from .overwrite import TRANSFORM, overwrite


def set(self: Array, other: Any) -> None:
    """Take the data of `other`, keeping this object, its name and its pins."""
    from pyarray._arrays.convert import convert  # It imports NumPy.

    value = convert(other, None if hasattr(other, "dtype") else self.dtype, warn=False)
    if (value.shape, value.dtype) != (self.shape, self.dtype):
        raise BadValueError(
            f"Cannot set {freed.describe(self)} to {dtype_name(value.dtype)} of shape "
            f"{value.shape}: it must stay {dtype_name(self.dtype)} of shape {self.shape}. To "
            "change either, pin the holder of the array and assign the new one to that."
        )
    refusal = None
    if self.valid:
        refusal = overwrite([self], [value], [type(self)]).get(0)
    elif in_transform():
        refusal = TRANSFORM
    else:
        _revive(self, value)
    if refusal:
        raise InUseError(f"Cannot set {freed.describe(self)}: {refusal}.")


def _revive(array: Array, value: mx.array) -> None:
    probe.call_on(stream_for(array.dtype), lambda: mx.array.__setitem__(array, WHOLE, value))
    before = freed.classes[type(array)]
    probe.set_class(array, Array if before is mx.array else before)
    freed.causes.pop(id(array), None)
    probe.adopt(array, False)


Array.set = set  # type: ignore[assignment]
