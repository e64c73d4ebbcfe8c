"""`pyarray diff`: what changed between two files."""

import argparse

from .inputs import change, read
from .output import render


def main(options: argparse.Namespace) -> int:
    print(render(change(read(options.earlier), read(options.later)), options.json))
    return 0
