"""The `Array` class. `wrappers.py` adds MLX's operators and methods to it."""

import copyreg
import os
import sys
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any, Self

import mlx.core as mx

from pyarray._base.display import framed
from pyarray._base.errors import BadValueError, InUseError
from pyarray._base.files import replacing
from pyarray._base.markup import Html, tag
from pyarray._base.privacy import unless_redacted
from pyarray._base.text import Bytes, counted, format_bytes, format_shape
from pyarray._cpython.frames import package_of
from pyarray._probe import probe

from . import freed, registry
from .dtypes import dtype_name, stream_for
from .graph import buffer_size
from .overwrite import TRANSFORM, overwrite
from .placeholder import WHOLE, in_transform
from .signatures import Signatures

if TYPE_CHECKING:
    from .convert import DtypeLike

_plain = mx.array


class Array(Signatures):
    """An MLX array that sweeps and scopes can free. Its operators and methods return `Array`s.

    The data is checked as by `from_values`: no value changes silently.
    """

    __slots__ = ()
    __module__ = "pyarray"

    def __new__(
        cls, data: Any, dtype: "DtypeLike | None" = None, *, name: str | None = None
    ) -> Self:
        from .convert import convert  # It imports NumPy.

        # Not in `__init__`: an error there would leave a half-made array in the traceback.
        registry.check_name(name)
        value = convert(data, dtype)
        if cls is not Array:
            value, source = _plain.__new__(cls), value
            fill = partial(_plain.__init__, value, source, source.dtype)
            probe.call_on(stream_for(source.dtype), fill)
        return named(value, name)  # type: ignore[return-value]

    def __init__(
        self, data: Any, dtype: "DtypeLike | None" = None, *, name: str | None = None
    ) -> None:
        pass

    @property
    def name(self) -> str | None:
        """What logs and errors call this array."""
        return registry.names.get(self)

    @name.setter
    def name(self, name: str | None) -> None:
        registry.set_name(self, name)

    @property
    def pins(self) -> int:
        """How many times this array itself is pinned. Pins on its holders do not count."""
        return registry.pin_count(self)

    @property
    def valid(self) -> bool:
        """Whether the array has data: False once it is freed, or while it is only declared."""
        return not freed.is_freed(self)

    def set(self, other: Any) -> None:
        """Take the data of `other`, keeping this object, its name and its pins."""
        from .convert import convert  # It imports NumPy.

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

    def clone(self) -> "Array":
        """Return a new handle on the same data, with the same name and no pins."""
        freed.refuse_freed([self])
        return named(_plain.__copy__(self), self.name)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.npy` file at exactly `path`. A failure leaves an earlier file as it was."""
        import numpy as np

        # NumPy has no bfloat16; `mx.load` reads two-byte records as that.
        bfloat16 = self.dtype == mx.bfloat16
        data = (self.view(mx.uint16) if bfloat16 else self).__array__()
        with replacing(path) as file:
            np.save(file, data.view("V2") if bfloat16 else data)

    def __reduce__(self) -> tuple[Any, ...]:
        freed.refuse_freed([self])
        arguments = (type(self), (_plain.__copy__(self),), {"name": self.name})
        return copyreg.__newobj_ex__, arguments  # type: ignore[attr-defined]

    def __structlog__(self) -> dict[str, Any]:
        return {
            "name": unless_redacted(self.name, None),
            "pins": self.pins,
            "dtype": dtype_name(self.dtype),
            "shape": self.shape,
            "nbytes": Bytes(self.nbytes),
            "valid": self.valid,
        }

    def _repr_html_(self) -> str:
        """Return the array as HTML for a notebook, leaving out its values if it is pending."""
        if not self.valid:
            return framed(tag("div.pa-finding", freed.fate(self)))
        is_pending = buffer_size(self) is None
        facts = [f"{dtype_name(self.dtype)} {format_shape(self.shape)}", format_bytes(self.nbytes)]
        facts += [counted(self.pins, "pin")] * bool(self.pins) + ["pending"] * is_pending
        name, note = tag("b.pa-name", self.name or "Array"), tag("span.pa-note", ", ".join(facts))
        lines = [] if is_pending else _plain.__repr__(_plain.__copy__(self)).splitlines()
        values = tag("pre", *(part for line in lines for part in (line, Html("\n"))))
        return framed(tag("div", name, " ", note), values)

    def __format__(self, spec: str) -> str:
        return _text(self, spec, sys._getframe().f_back)

    def __repr__(self) -> str:
        return _text(self, None, sys._getframe().f_back)

    __str__ = __repr__


def _revive(array: Array, value: mx.array) -> None:
    probe.call_on(stream_for(array.dtype), lambda: _plain.__setitem__(array, WHOLE, value))
    before = freed.classes[type(array)]
    probe.set_class(array, Array if before is _plain else before)
    freed.causes.pop(id(array), None)
    probe.adopt(array, False)


def _text(array: Array, spec: str | None, caller: FrameType | None) -> str:
    # Only structlog's JSON renderer asks for `__structlog__`; the others would evaluate.
    if caller and package_of(caller) == "structlog":
        fields = ", ".join(f"{key}={value!r}" for key, value in array.__structlog__().items())
        return f"Array({fields})"
    if not array.valid and not spec:
        return f"<Array: {freed.fate(array)}>"
    return _plain.__repr__(array) if spec is None else _plain.__format__(array, spec)


def named(array: mx.array, name: str | None) -> Array:
    """Track an array that was just made."""
    registry.set_name(array, name)
    probe.adopt(array, True)
    return array  # type: ignore[return-value]
