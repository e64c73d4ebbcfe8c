"""Checking what a caller passes as a holder."""

from collections.abc import Iterable
from types import ModuleType

import numpy as np

from pyarray._base.errors import BadTypeError
from pyarray._native.probe import is_globals

from .paths import type_name


def holders_only(objs: Iterable[object], verb: str) -> list[object]:
    """The objects without any None. Refuses those through which no array is ever reached."""
    found = [obj for obj in objs if obj is not None]
    for obj in found:
        hopeless = (str, bytes, int, float, complex, np.generic, type, ModuleType)
        if issubclass(type(obj), hopeless) or is_globals(obj):
            kind = "module's globals" if is_globals(obj) else type_name(obj)
            raise BadTypeError(
                f"Cannot {verb} a {kind}: no array is reached through it. Pass an MLX array, or "
                "what holds one, such as a model, a list or a dict."
            )
    return found
