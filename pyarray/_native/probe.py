"""The probe's face: it tells the extension about MLX, and checks that the hooks see what they must.

Importing this changes nothing in MLX. `_probe.pyi` describes the extension's own functions.
"""

import functools
import sysconfig
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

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

MlxFunction: type = type(mx.exp)
Transform: type = type(mx.grad(mx.exp))
"""The class of what `compile`, `grad` and `vmap` return."""
_MlxMethod = type(vars(mx.array)["__add__"])
_BoundMethod = type(mx.array.tolist.__get__(0))

_CONSTRUCTORS = ("__init__", "__setstate__")
_EVALUATORS = (
    *("eval", "async_eval", "save", "savez", "savez_compressed", "save_safetensors", "save_gguf"),
    *("item", "tolist", "__bool__", "__int__", "__float__", "__complex__", "__index__"),
    *("__repr__", "__format__", "__bytes__", "__array__", "__dlpack__", "__getstate__"),
)
# What these return is a function that no namespace has, so they stay hooked to catch each one.
_FACTORIES = ("import_function", "metal_kernel", "cuda_kernel", "precompiled_cuda_kernel")

try:
    _probe.set_up(mx.array, MlxFunction, _BoundMethod, Transform, np.ndarray, threading.local())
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
    ordinary, constructors, evaluators = [], [], []
    known = {id(function): (space, name, function) for space, name, function in _functions(mx)}
    for space, name, function in known.values():
        if space is mx.array and name in _CONSTRUCTORS:
            constructors.append(function)
        elif space in (mx, mx.array) and name in _EVALUATORS:
            evaluators.append(function)
        elif name not in _FACTORIES:
            ordinary.append(function)
    hooked = set(map(id, ordinary + constructors + evaluators))
    # The factories, what they have made so far, and the functions of extensions to MLX.
    others = [function for function in _probe.instances(MlxFunction) if id(function) not in hooked]
    try:
        _probe.install(ordinary, constructors, evaluators, others)
    except TypeError as error:
        raise unsupported(str(error)) from None
    token = object()
    try:
        _probe.watch(token, False, None)
        if problem := _first_problem():
            raise problem
    finally:
        _probe.unwatch(token)


def _first_problem() -> PyArrayError | None:
    older = _probe.evaluations()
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
    if _probe.evaluations() == older:
        return unsupported("an evaluation goes unseen")
    return None
