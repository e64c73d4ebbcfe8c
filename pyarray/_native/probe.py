"""The probe's face: it tells the extension about MLX, and checks that the hooks see what they must.

Importing this changes nothing in MLX. `_probe.pyi` describes the extension's own functions.
"""

import functools
import sysconfig
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from pyarray._base.errors import PyArrayError, unsupported

try:
    from . import _probe
except ImportError as error:
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        problem = "pyarray does not support free-threaded Python. Use a build with the GIL."
    else:
        problem = "pyarray's C extension is not built for this Python. Run `pip install .` again."
    raise ImportError(problem) from error

from ._probe import *

T = TypeVar("T")

MlxFunction: type = type(mx.exp)
Transform: type = type(mx.grad(mx.exp))
"""The class of what `compile`, `grad` and `vmap` return."""
_MlxMethod = type(vars(mx.array)["__add__"])
_BoundMethod = type(mx.array.tolist.__get__(0))

_IN_PLACE = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_READS = "item tolist __bool__ __int__ __float__ __complex__ __index__ __repr__ __format__"
# The hook for each function of `mlx.core` and each method of an array that is no ordinary call.
_ROLES = {
    **dict.fromkeys(["__init__", "__setstate__"], "construction"),
    **dict.fromkeys(["__setitem__", *(f"__i{name}__" for name in _IN_PLACE.split())], "update"),
    **dict.fromkeys(["vjp", "jvp", "export_function"], "tracing"),
    **dict.fromkeys(["asarray", "from_dlpack"], "copy"),
    "eval": "eval",
    "async_eval": "async_eval",
    **dict.fromkeys(_READS.split(), "read"),
    **dict.fromkeys(["__bytes__", "__array__", "__dlpack__", "__getstate__"], "read"),
    **dict.fromkeys(["save", "savez", "savez_compressed", "save_safetensors", "save_gguf"], "read"),
}
# Asking what an array is like is no use of it.
_DESCRIBERS = {"shape", "dtype", "size", "ndim", "itemsize", "nbytes", "__len__"}
_DESCRIBERS |= {"get_array_buffer_size", "export_to_dot"}
# What these return is a function that no namespace has, so they stay hooked to catch each one.
_FACTORIES = {"import_function", "metal_kernel", "cuda_kernel", "precompiled_cuda_kernel"}

try:
    _probe.set_up(
        mx.array,
        MlxFunction,
        _BoundMethod,
        Transform,
        np.ndarray,
        threading.local(),
        mx.default_device,
        mx.set_default_device,
    )
except TypeError as error:
    raise unsupported(str(error)) from None


def _functions(namespace: ModuleType | type) -> Iterator[tuple[Any, str, Any]]:
    """Each function and method of MLX's under this, with its namespace and its name."""
    for name, member in vars(namespace).items():
        if isinstance(member, property):
            member = member.fget
        if type(member) in (MlxFunction, _MlxMethod):
            yield namespace, name, member
        elif isinstance(namespace, ModuleType) and isinstance(member, ModuleType | type(mx.array)):
            yield from _functions(member)


@functools.cache
def make_ready() -> None:
    """Call this before arming the probe."""
    known = {id(function): (space, name, function) for space, name, function in _functions(mx)}
    # What the factories have made so far, and the functions of extensions to MLX.
    roles = [(f, "for good") for f in _probe.instances(MlxFunction) if id(f) not in known]
    for space, name, function in known.values():
        is_core = space in (mx, mx.array)
        if name in _FACTORIES:
            roles.append((function, "for good"))
        elif space is not Transform and not (is_core and name in _DESCRIBERS):
            roles.append((function, _ROLES.get(name, "call") if is_core else "call"))
    try:
        _probe.install(roles)
    except TypeError as error:
        raise unsupported(str(error)) from None
    token = object()
    try:
        _probe.watch(token, False, None)
        if problem := _first_problem():
            raise problem
    finally:
        _probe.unwatch(token)


def call_on(device: mx.Device, function: Callable[[], T]) -> T:
    """Call it with `device` as the default for this thread alone, which `mx.stream` cannot do."""
    if device == mx.default_device():
        return function()
    make_ready()
    return _probe.call_on_device(device, function)


def _first_problem() -> PyArrayError | None:
    older = _probe.counters()[1]
    x = mx.array(1.0)
    inputs, outputs = [x], [x]

    def negate() -> None:
        outputs[0] = -inputs[0]

    compiled = mx.compile(negate, inputs=inputs, outputs=outputs)
    compiled()
    compiled()
    made = {
        "its constructor": x,
        "a function": mx.negative(x),
        "an operator": x + x,
        "a transform": mx.vmap(mx.negative)(x[None]),
        "a compiled function": outputs[0],
    }
    for way, array in made.items():
        if not _probe.order(array):
            return unsupported(f"an array made by {way} goes unseen")
    if _probe.order(inputs[0]) > _probe.order(x):
        return unsupported("the inputs of a compiled function pass for its outputs")
    mx.eval()
    if _probe.counters()[1] == older:
        return unsupported("an evaluation goes unseen")
    return None
