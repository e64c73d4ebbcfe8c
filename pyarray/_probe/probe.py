"""Setting up the probe: telling the extension about MLX, and checking that its hooks work.

Importing this changes nothing in MLX. `_probe.pyi` describes the extension's own functions.
"""

import functools
import gc
import itertools
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, ModuleType
from typing import Any, TypeVar

import mlx.core as mx

from pyarray._base.errors import unsupported
from pyarray._probe.extension import compiled as _probe  # First: it says why if that is missing.

from ._probe import *

T = TypeVar("T")

MlxFunction: type = type(mx.exp)
Transform: type = type(mx.grad(mx.exp))
"""The class of what `compile`, `grad` and `vmap` return."""
_MlxMethod = type(vars(mx.array)["__add__"])
originals: dict[str, Any] = dict(vars(mx))
"""The members of `mlx.core`, of which a library may later replace some."""
_BoundMethod = type(mx.array.tolist.__get__(0))

_IN_PLACE = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_READS = "item tolist __bool__ __int__ __float__ __complex__ __index__ __repr__ __format__"
# The hook for each function of `mlx.core` and each method of an array that is no ordinary call.
_ROLES = {
    **dict.fromkeys(["__init__", "__setstate__"], "construction"),
    **dict.fromkeys(["__setitem__", *(f"__i{name}__" for name in _IN_PLACE.split())], "update"),
    "vjp": "vjp",
    "jvp": "tracing",
    **dict.fromkeys(["export_function", "exporter"], "export"),
    **dict.fromkeys(["asarray", "from_dlpack"], "copy"),
    "eval": "eval",
    "async_eval": "async_eval",
    "synchronize": "synchronize",
    "clear_cache": "clear",
    "set_cache_limit": "cache_limit",
    **dict.fromkeys(_READS.split(), "read"),
    **dict.fromkeys(["__bytes__", "__getstate__"], "read"),
    **dict.fromkeys(["save", "savez", "savez_compressed", "save_gguf"], "read"),
    **dict.fromkeys(["__array__", "__dlpack__"], "view"),
    "save_safetensors": "save",
    "load": "load",
}
# Asking what an array is like is no use of it.
_DESCRIBERS = {"shape", "dtype", "size", "ndim", "itemsize", "nbytes", "__len__"}
_DESCRIBERS |= {"get_array_buffer_size", "export_to_dot"}
# What these return is a function that no namespace has, so they stay hooked to catch each one.
_FACTORIES = {"import_function", "metal_kernel", "cuda_kernel", "precompiled_cuda_kernel"}

try:
    _probe.set_up(
        array=mx.array,
        function=MlxFunction,
        bound_method=_BoundMethod,
        transform=Transform,
        default_device=mx.default_device,
        set_default_device=mx.set_default_device,
        random=mx.random,
        built=mx.float32,
        unbuilt=mx.array.__new__(mx.array),
    )
except TypeError as error:
    raise unsupported(str(error)) from None


def _functions(namespace: ModuleType | type) -> Iterator[tuple[Any, str, Any]]:
    """Yield each of MLX's functions and methods in a namespace, with where it is and its name."""
    for name, member in vars(namespace).items():
        if isinstance(member, property):
            member = member.fget
        if type(member) in (MlxFunction, _MlxMethod):
            yield namespace, name, member
        elif isinstance(namespace, ModuleType) and isinstance(member, ModuleType | type(mx.array)):
            yield from _functions(member)


def _role(space: object, name: str) -> str | None:
    if space is mx.FunctionExporter and name == "__call__":
        return "exporter"
    if space is mx.random and name not in ("seed", "key", "split") and name[0] != "_":
        return "draw"
    if space in (mx, mx.array):
        return None if name in _DESCRIBERS or name in _FACTORIES else _ROLES.get(name, "call")
    return None if space is Transform or name in _FACTORIES else "call"


@functools.cache
def install_hooks() -> dict[int, str]:
    """Tell the probe of MLX's own functions. Returns their names by id. Nothing is hooked yet."""
    known = {id(function): (space, name, function) for space, name, function in _functions(mx)}
    roles = [(function, _role(space, name)) for space, name, function in known.values()]
    if type(gc.collect) is BuiltinFunctionType:  # Or else a test has replaced it.
        roles.append((gc.collect, "clear"))
    try:
        _probe.install([(function, role) for function, role in roles if role])
    except TypeError as error:
        raise unsupported(str(error)) from None
    return {key: name for key, (_, name, _) in known.items()}


@functools.cache
def make_ready() -> None:
    """Call this before arming the probe. It runs no MLX."""
    names = install_hooks()
    # The factories, what they have made so far, and the functions of extensions to MLX.
    for function in _probe.instances(MlxFunction):
        if id(function) not in names or names[id(function)] in _FACTORIES:
            _probe.follow(function)


def call_on(device: mx.Device, function: Callable[[], T]) -> T:
    """Call a function with `device` as the default for this thread alone, as `mx.stream` cannot."""
    if device == mx.default_device():
        return function()
    make_ready()
    return _probe.call_on_device(device, function)


def read_cache_limit() -> int:
    """Return the limit of MLX's buffer cache. MLX has no getter, so this sets it and puts it back.

    With no GPU, MLX first waits for its streams.

    Both calls are made from C, so that no other thread and no interrupt comes between them.
    """
    limit, same_limit = itertools.tee(map(mx.set_cache_limit, [1 << 62]))
    _probe.quietly(map(mx.set_cache_limit, same_limit).__next__)
    return next(limit)


_is_checked = False


def check() -> None:
    """Raise if the probe cannot see into this MLX.

    Finding out makes a few arrays, so it is put off until the program has made one of its own.
    """
    global _is_checked
    if _is_checked or not (_probe.counters().ticks or _has_made_an_array()):
        return
    make_ready()
    token = object()
    try:
        _probe.watch(token)
        if symptom := _probe.quietly(_first_symptom):
            raise unsupported(symptom)
    finally:
        _probe.unwatch(token)
    _is_checked = True


def _has_made_an_array() -> bool:
    return any(map(_probe.is_array, _probe.all_but_tuples(-1)))


def _first_symptom() -> str | None:
    x = mx.array([1.0])
    steps: dict[str, Callable[[], object]] = {
        "an array made by its constructor": lambda: mx.array(1.0),
        "an array made by a function": lambda: mx.negative(x),
        "an array made by an operator": lambda: x + x,
        "an array made by a transform": lambda: mx.vmap(lambda row: row)(x),
        "an evaluation": mx.eval,
    }
    for what, step in steps.items():
        before = _probe.counters().own_steps
        step()
        if _probe.counters().own_steps == before:
            return f"{what} goes unseen"
    # It is not called: at the first such call, MLX reads MLX_DISABLE_COMPILE for good.
    compiled = mx.compile(mx.negative, inputs=["inputs"], outputs=["outputs"])
    if gc.get_referents(compiled) != [Transform, ["inputs"], ["outputs"], mx.negative]:
        return "its compiled functions are laid out differently"
    return None
