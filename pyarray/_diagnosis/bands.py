"""Splitting a recording's memory into one band for each of its main holders, for a chart."""

from pyarray._records.bands import Band, Bands, totals
from pyarray._records.recording import Recording, RecordingKind
from pyarray._records.sums import container, grouped

from .holder_series import HolderSeries, join
from .report import WITH_NO_ARRAY, Finding, LeakKind
from .series import Series

_MOST_NAMED = 4
# A holder below this share of the largest of its kind could not be seen, so it gets no name.
_LEAST_SHARE = 0.01


def bands_of(
    recording: Recording, series: Series, blamed: list[HolderSeries], findings: list[Finding]
) -> Bands:
    """Return the bands of a recording. `blamed` has the holders that the findings name."""
    rows, kinds = {id(row) for each in blamed for row in each.last}, {f.kind for f in findings}
    by_container = grouped(
        series.holders, lambda each: (id(each.last[0]) in rows, container(each.last[0]))
    )
    bands: dict[bool, list[Band]] = {True: [], False: []}
    for (grows, _), members in by_container.items():
        whole = join(members)
        bands[grows].append(Band(whole.name, whole["kept_bytes"]))
    return Bands(
        unit="steps" if recording.kind is RecordingKind.STEPS else "seconds",
        times=list(map(recording.time_of, series.samples)),
        growing=_few(bands[True], "others that grow"),
        other=_few(bands[False], "other holders"),
        unowned=series.unexplained,
        cache=series.total("cache_bytes"),
        unowned_grows=not kinds.isdisjoint(WITH_NO_ARRAY),
        cache_grows=LeakKind.BUFFER_CACHE in kinds,
    )


def _few(bands: list[Band], others: str) -> list[Band]:
    bands = sorted((b for b in bands if max(b.values) > 0), key=lambda band: -max(band.values))
    least = max(bands[0].values) * _LEAST_SHARE if bands else 0
    named = [band for band in bands[:_MOST_NAMED] if max(band.values) >= least]
    rest = bands[len(named) :]
    return [*named, Band(others, totals(rest))] if rest else named
