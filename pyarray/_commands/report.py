"""`pyarray report`: draw files as one page."""

import argparse
import os

from pyarray._base.files import replacing
from pyarray._base.text import printable
from pyarray._reporters.page import page

from .inputs import expand, read_all
from .output import refuse_to_overwrite


def main(options: argparse.Namespace) -> int:
    files = expand(options.files)
    refuse_to_overwrite(files, options.output, "report", "file that it reads")
    content, names = read_all(files, options.ignore), [os.path.basename(file) for file in files]
    text = page(" to ".join([names[0], *names[1:][-1:]]), content)
    with replacing(options.output) as file:
        file.write(text.encode())
    print(f"Wrote {printable(options.output)}.")
    return 0
