"""`pyarray diff`: what changed between two files."""

import argparse
import re
import sys
from collections.abc import Callable
from fractions import Fraction

from pyarray._base.errors import BadValueError
from pyarray._base.text import format_bytes, parse_bytes
from pyarray._diagnosis.comparison import compare
from pyarray._diagnosis.snapshot import Snapshot

from .inputs import read
from .output import render


def main(options: argparse.Namespace) -> int:
    limit = options.fail_on_rise
    allowed = None if limit is None else _allowed_rise(limit)
    earlier, later = read(options.earlier), read(options.later)
    change = compare(earlier, later)
    print(render(change, options.json))
    rises = {"The peak": (change.peak.earlier_bytes, change.totals.peak_bytes)}
    if isinstance(later, Snapshot):  # Its peak may be from long before.
        rises["Active memory"] = earlier.totals.active_bytes, change.totals.active_bytes
    for name, (before, rise) in rises.items():
        if allowed and rise > allowed(before):
            print(
                f"pyarray: {name} rose by {format_bytes(rise)}, over {limit.strip()}.",
                file=sys.stderr,
            )
            return 1
    return 0


def _allowed_rise(limit: str) -> Callable[[int], Fraction | int]:
    if percent := re.fullmatch(r"\s*(\d{1,9}\.?\d{0,9})\s*%\s*", limit):
        return lambda before: before * Fraction(percent[1]) / 100
    try:
        amount = parse_bytes(limit)
    except BadValueError:
        problem = (
            f"--fail-on-rise takes a share such as 10% or a size such as '64 MiB', not {limit!r}."
        )
        raise BadValueError(problem) from None
    return lambda before: amount
