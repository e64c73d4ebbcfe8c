"""`pyarray export`: write recordings as a Chrome trace."""

import argparse
import os
from itertools import chain

from pyarray._base.files import replacing
from pyarray._base.text import printable
from pyarray._reporters import chrome

from .inputs import expand, timeline_of
from .output import refuse_to_overwrite


def main(options: argparse.Namespace) -> int:
    files = expand(options.files)
    refuse_to_overwrite(files, options.output, "trace", "recording")
    for path in files:
        os.stat(path)
    processes = (
        chrome.events(os.path.basename(path), number, timeline_of(path))
        for number, path in enumerate(files, 1)
    )
    with replacing(options.output) as file:
        chrome.write(file, chain.from_iterable(processes))
    print(f"Wrote {printable(options.output)}. Open it in Perfetto.")
    return 0
