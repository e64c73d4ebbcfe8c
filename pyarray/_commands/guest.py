"""What `pyarray attach` runs inside the process that it watches."""

import atexit
import threading
import time
from contextlib import suppress
from pathlib import Path

from pyarray._cpython import observers, process
from pyarray._recording.recorder import record

_POLL_SECONDS = 0.1


def begin(folder: str, output: str, host: int) -> None:
    """Record until the `host` process takes the file `watching` away, or is gone."""
    watching, recorder, ended = Path(folder, "watching"), record(output), threading.Lock()

    def end() -> None:
        with ended:
            recorder.__exit__()

    def stay() -> None:
        with suppress(OSError):  # The host has given up.
            watching.touch()
        while watching.exists() and process.exists(host):
            time.sleep(_POLL_SECONDS)
        end()
        atexit.unregister(end)

    recorder.__enter__()
    atexit.register(end)
    observers.start(stay)
