"""Putting a graph and its data file in place together, or not at all."""

import os
from pathlib import Path


def swap_in(stage: Path, target: Path, data_name: str) -> None:
    """Move the staged files beside `target`. After a failure the earlier ones are back."""
    # The graph leaves first and arrives last, so that none ever stands beside the wrong data.
    names, folder = [target.name, data_name], target.parent
    (earlier := stage.with_name("earlier")).mkdir()
    moves = [(folder / name, earlier / name) for name in names if (folder / name).is_file()]
    moves += [(stage / name, folder / name) for name in names[::-1] if (stage / name).exists()]
    for name in names:
        if (stage / name).exists():
            with (stage / name).open("rb") as file:
                os.fsync(file.fileno())
    started = []
    try:
        for source, destination in moves:
            started.append((source, destination))
            source.replace(destination)
    except BaseException:
        for source, destination in reversed(started):
            if not source.exists():
                destination.replace(source)
        raise
