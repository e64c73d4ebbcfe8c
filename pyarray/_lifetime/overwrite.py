"""The one place that replaces an array's buffer. `_native/overwrite.c` says why that is safe."""

from functools import partial

import mlx.core as mx

from pyarray._arrays.convert import stream_for
from pyarray._arrays.placeholder import check_support, in_transform
from pyarray._native import probe

TRANSFORM = "a transform such as grad, compile or vmap is running; do this outside it"
RANDOM_STATE = "it is MLX's random state, which every later random call needs"
VIEW = "a NumPy view or memoryview points into it; delete the view, or copy with np.array()"
UNSEEN = (
    "another thread, a NumPy view, C code or an unfinished expression refers to it; "
    "try again once that has let go"
)


def overwrite(
    arrays: list[mx.array],
    values: list[mx.array] | None,
    classes: list[type] | None,
    *,
    all_or_none: bool = False,
) -> dict[int, str]:
    """Give each array its value and class, and return the reasons for those refused, by index.

    With no values, only say what would be refused.
    """
    if in_transform():
        return dict.fromkeys(range(len(arrays)), TRANSFORM)
    check_support()
    key = _random_key(arrays)
    reasons = {}
    assign = partial(probe.overwrite, arrays, values, classes, key, all_or_none)
    for index, viewed in probe.call_on(_device_for(arrays), assign).items():
        if arrays[index] is key:
            reasons[index] = RANDOM_STATE
        else:
            reasons[index] = VIEW if viewed else UNSEEN
    return reasons


def _device_for(arrays: list[mx.array]) -> mx.Device:
    """Assigning can reshape or broadcast, and takes no stream."""
    device = mx.default_device()
    return device if device.type == mx.cpu else stream_for(*{array.dtype for array in arrays})


def _random_key(arrays: list[mx.array]) -> mx.array | None:
    """This thread's random state, if it can be among the arrays.

    Asking for it makes one, and MLX can abort as it drops the key of a thread that ends just before
    the interpreter does.
    """
    if any(array.nbytes == 8 and array.dtype == mx.uint32 for array in arrays):
        return mx.random.state[0]  # type: ignore[index,no-any-return]
    return None
