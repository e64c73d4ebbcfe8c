"""A recording's memory over time, split by holder."""

from typing import NamedTuple


class Band(NamedTuple):
    name: str
    values: list[int]


def totals(bands: list[Band]) -> list[int]:
    return [sum(values) for values in zip(*(band.values for band in bands), strict=True)]
