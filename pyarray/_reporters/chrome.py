"""A recording in Chrome's Trace Event Format, which Perfetto opens."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from pyarray._base.text import printable
from pyarray._records import storage
from pyarray._records.timeline import Entry, Mark, Point, StepPeak


def write(file: BinaryIO, events: Iterable[dict[str, Any]]) -> None:
    file.write(f'{{"otherData":{json.dumps(storage.header("trace"))},"traceEvents":['.encode())
    for i, event in enumerate(events):
        file.write((b",\n" if i else b"\n") + json.dumps(event).encode())
    file.write(b"\n]}\n")


def events(name: str, process: int, entries: Iterable[Entry]) -> Iterator[dict[str, Any]]:
    def event(phase: str, name: str, seconds: float = 0, **more: Any) -> dict[str, Any]:
        where = {"pid": process, "tid": process, "ts": round(seconds * 1e6)}
        return {"ph": phase, "name": printable(name)} | where | more

    yield event("M", "process_name", args={"name": printable(name)})
    threads: dict[str, int] = {}
    for entry in entries:
        if isinstance(entry, Point):
            memory = entry.totals
            figures = {
                "held": memory.reachable_bytes + memory.garbage_bytes,
                "unowned": memory.unowned_bytes,
                "cache": memory.cache_bytes,
                "peak": memory.peak_bytes,
            }
            yield event("C", "MLX bytes", entry.seconds, args=figures)
        elif isinstance(entry, StepPeak):
            yield event("C", "Step's peak", entry.seconds, args={"bytes": entry.step_peak})
        elif isinstance(entry, Mark):
            yield event("i", entry.mark or "mark", entry.seconds, s="p")
        else:
            if entry.thread not in threads:
                threads[entry.thread] = process * 1_000_000 + len(threads)
                label = {"name": printable(entry.thread)}
                yield event("M", "thread_name", tid=threads[entry.thread], args=label)
            facts = {
                "dur": round(entry.duration * 1e6),
                "args": {"released_bytes": entry.released_bytes},
            }
            yield event("X", entry.scope, entry.seconds, tid=threads[entry.thread], **facts)
