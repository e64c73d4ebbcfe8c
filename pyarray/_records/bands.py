"""A recording's memory over time, split by holder for a chart."""

from typing import NamedTuple


class Band(NamedTuple):
    name: str
    values: list[int]
    """The band's bytes at each time."""


class Bands(NamedTuple):
    """A recording's bands. At each time they add up to MLX's active memory and its cache."""

    unit: str
    """What the times count: `seconds` or `steps`."""
    times: list[float]
    growing: list[Band]
    """The holders that a finding names, largest first."""
    other: list[Band]
    unowned: list[int]
    cache: list[int]
    unowned_grows: bool
    """Whether a finding is about the memory that no array owns."""
    cache_grows: bool


def totals(bands: list[Band]) -> list[int]:
    return [sum(values) for values in zip(*(band.values for band in bands), strict=True)]
