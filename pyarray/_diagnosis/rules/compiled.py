"""The rules for growth with no array: `compile_retrace`, `compile_capture` and `unexplained`."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from pyarray._base.paths import Path, StepKind
from pyarray._base.text import counted
from pyarray._diagnosis import trend
from pyarray._diagnosis.report import Finding, LeakKind
from pyarray._diagnosis.series import Series
from pyarray._diagnosis.thresholds import LEAST_IN_A_LIBRARY
from pyarray._records.sample import Compiled

from .claims import NODE_BYTES, Claim, Unclaimed

# A program may well have a few shapes.
_LEAST_TRACES = 8
_FIXES = {
    LeakKind.COMPILE_CAPTURE: (
        "pass the arrays that it reads as arguments or in inputs=: each trace keeps its own"
    ),
    LeakKind.COMPILE_RETRACE: (
        "pad its inputs to a few fixed shapes, and pass changing numbers as arrays"
    ),
}


def retraces(unclaimed: Unclaimed) -> Iterator[Claim]:
    series, samples = unclaimed.series, unclaimed.series.samples
    seen: dict[str, list[Compiled | None]] = defaultdict(lambda: [None] * len(samples))
    for i, sample in enumerate(samples):
        for compiled in sample.compiled:
            seen[compiled.site][i] = compiled
    growing = [(n, found) for found in seen.values() if (n := _more_traces(series, found))]
    buffers = series.unexplained_growth if unclaimed.has_unexplained else 0
    captures = buffers and trend.rise([sample.lost_captures for sample in samples]) > 1
    kind = LeakKind.COMPILE_CAPTURE if captures else LeakKind.COMPILE_RETRACE
    for traces, found in growing:
        known = [compiled for compiled in reversed(found) if compiled]
        last, share = known[0], traces / sum(n for n, _ in growing)
        # A function's bare name stands in where no path to it was found.
        paths = Counter(c._path for c in known if not _is_bare_name(c._path))
        holder = paths.most_common(1)[0][0] if paths else last._path
        if last.operations is not None:
            host = last.operations * traces // max(1, last.traces) * NODE_BYTES
        else:
            host = int(trend.rise(series.total("host_bytes")) * share)
            if not captures and host < series.thresholds.least_bytes:
                continue
        amount = int(buffers * share) + (0 if captures else host)
        detail, site = f"traced again {counted(traces, 'time')}", last.call or last.site
        finding = Finding(kind, holder, site, amount, detail, _FIXES[kind], _stack=last.stack)
        yield Claim(finding, [series.rest])


def _is_bare_name(path: Path) -> bool:
    return any(step.kind is StepKind.FUNCTION for step in path)


def _more_traces(series: Series, found: list[Compiled | None]) -> int:
    thresholds, counts = series.thresholds, [each.traces if each else 0 for each in found]
    grown = series.growth(counts, 2, series.times)
    if not thresholds.allows_filling:
        return grown
    in_library = any(compiled and compiled.in_library for compiled in found)
    least = LEAST_IN_A_LIBRARY if in_library else _LEAST_TRACES
    return grown if grown >= least and trend.keeps_pace(counts, series.times) else 0


def unexplained(unclaimed: Unclaimed) -> Iterator[Claim]:
    if unclaimed.has_unexplained and (grown := unclaimed.series.surely_unexplained):
        detail = "active memory that no array, pending graph or compiled function accounts for"
        fix = "look for an extension or another framework that holds MLX buffers"
        yield Claim(Finding(LeakKind.UNEXPLAINED, (), None, grown, detail, fix), [])
