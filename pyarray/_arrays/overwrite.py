"""The one place that replaces an array's buffer. `_probe/overwrite.c` says why that is safe."""

from collections.abc import Collection
from functools import partial

import mlx.core as mx

from pyarray._holders.pathfinder import class_name
from pyarray._probe import probe

from .dtypes import stream_for
from .placeholder import check_support, in_transform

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
    dtypes: Collection[mx.Dtype] = (),
    all_or_none: bool = False,
) -> dict[int, str]:
    """Give each array its value and class, and return the reasons for those refused, by index.

    With no values, only say what would be refused. Passing `dtypes` saves asking each array for its
    own.
    """
    if in_transform():
        return dict.fromkeys(range(len(arrays)), TRANSFORM)
    probe.quietly(check_support)
    dtypes = dtypes or {array.dtype for array in arrays}
    key = _random_key(arrays) if mx.uint32 in dtypes else None
    assign = partial(
        probe.overwrite, arrays, values=values, classes=classes, spared=key, all_or_none=all_or_none
    )
    # Assigning can reshape or broadcast, and takes no stream.
    refusals = probe.call_on(stream_for(*dtypes), assign)
    return {i: RANDOM_STATE if arrays[i] is key else _reason(refusals[i]) for i in refusals}


def any_may_be_viewed(arrays: list[mx.array]) -> bool:
    """Whether a view or C code may point into one of the arrays. This runs nothing of MLX's."""
    refusals = probe.overwrite(arrays, values=None, classes=None, spared=None, all_or_none=False)
    return bool(refusals)


def _reason(holder: type | None) -> str:
    if holder is None:
        return UNSEEN
    name = class_name(holder)
    if name in ("ndarray", "managedbuffer"):
        return VIEW
    return f"a {name} refers to it, and may be a view that points into it; delete that first"


def _random_key(arrays: list[mx.array]) -> mx.array | None:
    """Return this thread's random key, if one of the arrays looks like a key.

    Asking MLX for the key makes one, and MLX can abort as it drops the key of a thread that ends
    just before the interpreter does.
    """
    if any(array.nbytes == 8 and array.dtype == mx.uint32 for array in arrays):
        return mx.random.state[0]  # type: ignore[index,no-any-return]
    return None
