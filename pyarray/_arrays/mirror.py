"""Building `pyarray.core` from `mlx.core`."""

import abc
import sys
from types import ModuleType
from typing import Any

import mlx.core as mx

from pyarray._probe import probe

from .wrappers import Array  # With its operators.

_make = probe.Function(mx.array)


class _ArrayType(abc.ABCMeta):
    """The metaclass of `pyarray.core.array`, which makes every MLX array count as an instance.

    MLX's own metaclass allows no subclass, so `array` cannot do that as a subclass of MLX's array.
    """

    def __new__(cls, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> Any:
        if not bases:
            return super().__new__(cls, name, bases, members)
        metaclass: Any = type(mx.array)
        return metaclass(name, tuple(mx.array if b is array else b for b in bases), members)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return _make(*args, **kwargs)

    def __getattr__(cls, name: str) -> Any:
        return getattr(mx.array, name) if name.startswith("_") else getattr(Array, name)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is mx.array or other is Array

    def __hash__(cls) -> int:
        return id(cls)


class array(metaclass=_ArrayType):
    """Makes a tracked array as `mlx.core.array` would. Every MLX array is an instance."""

    __module__ = "pyarray.core"


array.register(mx.array)


class custom_function(mx.custom_function):
    __doc__ = mx.custom_function.__doc__
    __module__ = "pyarray.core"
    __call__ = probe.Method(mx.custom_function.__call__)


def mirror(source: ModuleType, target: ModuleType) -> None:
    """Fill `target` with the names of `source`, wrapped so that their results are tracked."""
    replaced = {id(mx.array): array, id(mx.custom_function): custom_function}
    for name, value in vars(source).items():
        if name in ("__name__", "__doc__", "__package__", "__loader__", "__spec__", "__file__"):
            continue
        if isinstance(value, ModuleType):
            submodule = ModuleType(f"{target.__name__}.{name}", value.__doc__)
            mirror(value, submodule)
            value = sys.modules[submodule.__name__] = submodule
        elif type(value) is type(mx.exp) and name != "__getattr__":
            value = probe.Function(value)
            value.__module__, value.__name__ = target.__name__, name
        setattr(target, name, replaced.get(id(value), value))
