# MLX's own parameters, with `Array` as the result.
# mypy: disable-error-code="assignment,override"

from collections.abc import Callable, Iterator
from typing import Any, ParamSpec

import mlx.core as mx

from .array import Array

_P = ParamSpec("_P")

def _tracked(method: Callable[_P, mx.array]) -> Callable[_P, Array]: ...
def _tracked_list(method: Callable[_P, list[mx.array]]) -> Callable[_P, list[Array]]: ...

class Signatures(mx.array):
    split = _tracked_list(mx.array.split)
    __abs__ = _tracked(mx.array.__abs__)
    __add__ = _tracked(mx.array.__add__)
    __and__ = _tracked(mx.array.__and__)
    __copy__ = _tracked(mx.array.__copy__)
    __deepcopy__ = _tracked(mx.array.__deepcopy__)
    __floordiv__ = _tracked(mx.array.__floordiv__)
    __ge__ = _tracked(mx.array.__ge__)
    __getitem__ = _tracked(mx.array.__getitem__)
    __gt__ = _tracked(mx.array.__gt__)
    __iadd__ = _tracked(mx.array.__iadd__)
    __iand__ = _tracked(mx.array.__iand__)
    __ifloordiv__ = _tracked(mx.array.__ifloordiv__)
    __ilshift__ = _tracked(mx.array.__ilshift__)
    __imatmul__ = _tracked(mx.array.__imatmul__)
    __imod__ = _tracked(mx.array.__imod__)
    __imul__ = _tracked(mx.array.__imul__)
    __invert__ = _tracked(mx.array.__invert__)
    __ior__ = _tracked(mx.array.__ior__)
    __ipow__ = _tracked(mx.array.__ipow__)
    __irshift__ = _tracked(mx.array.__irshift__)
    __isub__ = _tracked(mx.array.__isub__)
    __itruediv__ = _tracked(mx.array.__itruediv__)
    __ixor__ = _tracked(mx.array.__ixor__)
    __le__ = _tracked(mx.array.__le__)
    __lshift__ = _tracked(mx.array.__lshift__)
    __lt__ = _tracked(mx.array.__lt__)
    __matmul__ = _tracked(mx.array.__matmul__)
    __mod__ = _tracked(mx.array.__mod__)
    __mul__ = _tracked(mx.array.__mul__)
    __neg__ = _tracked(mx.array.__neg__)
    __or__ = _tracked(mx.array.__or__)
    __pos__ = _tracked(mx.array.__pos__)
    __pow__ = _tracked(mx.array.__pow__)
    __radd__ = _tracked(mx.array.__radd__)
    __rfloordiv__ = _tracked(mx.array.__rfloordiv__)
    __rmod__ = _tracked(mx.array.__rmod__)
    __rmul__ = _tracked(mx.array.__rmul__)
    __rpow__ = _tracked(mx.array.__rpow__)
    __rshift__ = _tracked(mx.array.__rshift__)
    __rsub__ = _tracked(mx.array.__rsub__)
    __rtruediv__ = _tracked(mx.array.__rtruediv__)
    __sub__ = _tracked(mx.array.__sub__)
    __truediv__ = _tracked(mx.array.__truediv__)
    __xor__ = _tracked(mx.array.__xor__)
    abs = _tracked(mx.array.abs)
    all = _tracked(mx.array.all)
    any = _tracked(mx.array.any)
    argmax = _tracked(mx.array.argmax)
    argmin = _tracked(mx.array.argmin)
    astype = _tracked(mx.array.astype)
    conj = _tracked(mx.array.conj)
    cos = _tracked(mx.array.cos)
    cummax = _tracked(mx.array.cummax)
    cummin = _tracked(mx.array.cummin)
    cumprod = _tracked(mx.array.cumprod)
    cumsum = _tracked(mx.array.cumsum)
    diag = _tracked(mx.array.diag)
    diagonal = _tracked(mx.array.diagonal)
    exp = _tracked(mx.array.exp)
    flatten = _tracked(mx.array.flatten)
    log = _tracked(mx.array.log)
    log10 = _tracked(mx.array.log10)
    log1p = _tracked(mx.array.log1p)
    log2 = _tracked(mx.array.log2)
    logcumsumexp = _tracked(mx.array.logcumsumexp)
    logsumexp = _tracked(mx.array.logsumexp)
    max = _tracked(mx.array.max)
    mean = _tracked(mx.array.mean)
    min = _tracked(mx.array.min)
    moveaxis = _tracked(mx.array.moveaxis)
    prod = _tracked(mx.array.prod)
    reciprocal = _tracked(mx.array.reciprocal)
    reshape = _tracked(mx.array.reshape)
    round = _tracked(mx.array.round)
    rsqrt = _tracked(mx.array.rsqrt)
    sin = _tracked(mx.array.sin)
    sqrt = _tracked(mx.array.sqrt)
    square = _tracked(mx.array.square)
    squeeze = _tracked(mx.array.squeeze)
    std = _tracked(mx.array.std)
    sum = _tracked(mx.array.sum)
    swapaxes = _tracked(mx.array.swapaxes)
    transpose = _tracked(mx.array.transpose)
    var = _tracked(mx.array.var)
    view = _tracked(mx.array.view)
    def __eq__(self, other: object) -> Any: ...
    def __ne__(self, other: object) -> Any: ...
    def __iter__(self) -> Iterator[Array]: ...
    @property
    def real(self) -> Array: ...
    @property
    def imag(self) -> Array: ...
    @property
    def T(self) -> Array: ...
    @property
    def mT(self) -> Array: ...
