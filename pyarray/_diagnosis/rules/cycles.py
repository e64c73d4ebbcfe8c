"""`reference_cycle`."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from pyarray._diagnosis.history import (
    LEAST_BYTES,
    History,
)
from pyarray._diagnosis.report import Finding, LeakKind
from pyarray._diagnosis.series import join
from pyarray._inspection.wording import size


def cycles(history: History) -> Iterator[Finding]:
    """Garbage rises and falls with the collector, so what counts is how often and how far."""
    by_cycle = defaultdict(list)
    for leaf in history.leaves:
        if leaf.last[0].via[0] == "cycle":
            path = leaf.last[0].path
            name = "".join(path).partition("()")[0] if path[0] == "<cycle>" else path[0]
            by_cycle[name].append(leaf)
    for series in map(join, by_cycle.values()):
        values, arrays = series["buffer_bytes"], series["arrays"]
        rises = [b - a for a, b in pairwise(arrays) if b > a]
        if (
            len(rises) >= 2
            and max(arrays) >= 3 * min(filter(None, arrays + rises))
            and max(series["nbytes"] + values) >= LEAST_BYTES
        ):
            grown = sum(max(0, b - a) for a, b in pairwise(values))
            detail = f"up to {size(max(values))} waits for the garbage collector"
            fix = "break the cycle (a weakref, or a loop for a recursive closure), or gc.collect()"
            yield Finding(
                LeakKind.REFERENCE_CYCLE,
                series.holder,
                series.site,
                grown,
                detail,
                fix,
                _stack=series.stack,
            )
