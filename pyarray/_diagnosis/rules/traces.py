"""`compile_retrace` and `compile_capture`."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from pyarray._diagnosis import trend
from pyarray._diagnosis.history import (
    LEAST_ROUNDS_IN_A_LIBRARY,
    History,
)
from pyarray._diagnosis.report import Finding, LeakKind
from pyarray._inspection.sample import (
    Compiled,
)
from pyarray._inspection.wording import counted

from .graphs import NODE_BYTES

_LEAST_TRACES, _LEAST_TRACES_IN_STEPS = 8, 2


def retraces(history: History, unowned: int) -> Iterator[Finding]:
    """`unowned` is the growth of buffers that nothing else accounts for."""
    seen: dict[str, list[Compiled | None]] = defaultdict(lambda: [None] * len(history.samples))
    for i, sample in enumerate(history.samples):
        for compiled in sample.compiled:
            seen[compiled.site][i] = compiled
    growing = [(n, found) for found in seen.values() if (n := _more_traces(history, found))]
    # Version 1 does not say whether the buffers are those of arrays from outside the traces.
    lost = [sample.lost_captures for sample in history.samples]
    captures = unowned and (None in lost or trend.rise([count or 0 for count in lost]) > 1)
    for traces, found in growing:
        known = [compiled for compiled in reversed(found) if compiled]
        last, share = known[0], traces / sum(n for n, _ in growing)
        # A function's bare name stands in where no path to it was found.
        paths = Counter(c.holder for c in known if not c.holder.endswith("()"))
        holder = paths.most_common(1)[0][0] if paths else last.holder
        if last.operations is None:
            host = int(trend.rise(history.total("host_bytes")) * share)
            if not captures and host < history.least_bytes:
                continue
        else:
            host = last.operations * traces // last.traces * NODE_BYTES
        if captures:
            kind, amount = LeakKind.COMPILE_CAPTURE, int(unowned * share)
            fix = (
                "pass the arrays that it reads as arguments or in inputs=: each trace keeps its own"
            )
        else:
            kind, amount = LeakKind.COMPILE_RETRACE, host + int(unowned * share)
            fix = "pad its inputs to a few fixed shapes, and pass changing numbers as arrays"
        detail = f"traced again {counted(traces, 'time')}"
        yield Finding(kind, holder, last.call or last.site, amount, detail, fix, _stack=last.stack)


def _more_traces(history: History, found: list[Compiled | None]) -> int:
    counts = [compiled.traces if compiled else 0 for compiled in found]
    grown = history.growth(counts, _LEAST_TRACES_IN_STEPS)
    if not history.dated:
        return grown
    in_library = any(compiled and compiled.in_library for compiled in found)
    least = LEAST_ROUNDS_IN_A_LIBRARY if in_library else _LEAST_TRACES
    return grown if grown >= least and trend.keeps_pace(counts, history.times) else 0
