"""`pyarray show`: explain a snapshot or a recording."""

import argparse

from pyarray._diagnosis.cluster import Cluster
from pyarray._diagnosis.report import LeakReport

from .inputs import expand, read_all
from .output import render


def main(options: argparse.Namespace) -> int:
    content = read_all(expand(options.files), options.ignore)
    print(render(content, options.json))
    reports = content.ranks if isinstance(content, Cluster) else [content]
    return int(
        options.fail_on_leak and any(isinstance(r, LeakReport) and r.findings for r in reports)
    )
