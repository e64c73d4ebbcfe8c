"""Threads and asyncio tasks that use everything at once: `python -m bench.stress [seconds] [seed]`.

It exits with an error after a crash, a deadlock, a wrong value or growth.
"""

import asyncio
import faulthandler
import gc
import queue
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import mlx.core as mx
import numpy as np
import structlog

import pyarray as pa
from pyarray._cpython.process import host_bytes

SIZE, THREADS, TASKS, ROUNDS = 4096, 4, 3, 5


class Actor:
    """Each public method is one thing to do. Every array is full of one known number."""

    def __init__(self, seed: int, mailbox: queue.Queue, shared: dict) -> None:
        self.random, self.mailbox, self.shared = random.Random(seed), mailbox, shared
        self.done, self.leaked = Counter(), []

    def _new(self) -> tuple[pa.Array, int]:
        number = self.random.randrange(1000)
        return pa.from_values(np.full(SIZE, number, np.float32)), number

    def _check(self, values: object, number: float) -> None:
        if not (np.array(values) == number).all():
            raise SystemExit(f"Wrong value: {values} for {number}.")

    async def scope(self) -> None:
        with pa.scope("step", include_untracked=self.random.random() < 0.5) as scope:
            x, number = self._new()
            self.leaked = [*self.leaked[-3:], x * 2]
            plain = mx.add(x, self.shared["one"])
            kept = scope.keep(plain, x + 1)
            if self.random.random() < 0.5:
                await asyncio.sleep(0)
        self._check(kept, number + 1)

    async def sweep(self) -> None:
        x, number = self._new()
        with pa.pinned(holder := {"x": x}, self.shared["one"]):
            await asyncio.sleep(0)
            pa.sweep(include_untracked=self.random.random() < 0.3)
            self._check(holder["x"] + self.shared["one"], number + 1)

    async def view(self) -> None:
        with pa.scope():
            x, number = self._new()
            view = np.asarray(x)
        self._new()
        self._check(view, number)

    async def gradient(self) -> None:
        x, number = self._new()
        self._check(mx.grad(lambda v: (pa.sweep(), (pa.track(v) * v).sum())[1])(x), 2 * number)

    async def send(self) -> None:
        with pa.scope(), suppress(queue.Full):
            x, number = self._new()
            self.mailbox.put_nowait(((x,), number))
            time.sleep(self.random.random() / 500)

    async def receive(self) -> None:
        """An array handed over unpinned may be freed, but never wrong."""
        with suppress(queue.Empty):
            arguments, number = self.mailbox.get_nowait()
            read = self.random.choice([np.array, mx.array.tolist, memoryview, pa.Array.clone])
            try:
                values = np.array(read(*arguments))
            except (RuntimeError, BufferError):
                self.done["freed in transit"] += 1
            else:
                self._check(values, number)

    async def look(self) -> None:
        if self.random.random() < 0.1:
            self.random.choice([pa.snapshot, pa.live_arrays, pa.log_arrays, gc.collect])()


ACTIONS = [name for name in vars(Actor) if not name.startswith("_")]


async def act(actor: Actor, until: float) -> Counter:
    while time.monotonic() < until:
        await getattr(actor, action := actor.random.choice(ACTIONS))()
        actor.done[action] += 1
        await asyncio.sleep(0)
    return actor.done


def main(seconds: float = 600, seed: int = 0) -> None:
    faulthandler.enable()
    faulthandler.dump_traceback_later(seconds + 120, exit=True)
    sys.setswitchinterval(1e-4)
    structlog.configure(
        logger_factory=structlog.ReturnLoggerFactory(),
        processors=[structlog.processors.JSONRenderer()],
    )
    mailbox, shared, seeds = queue.Queue(4), {"one": pa.from_value(1.0)}, random.Random(seed)
    pa.pin(shared)

    async def tasks(seed: int, until: float) -> Counter:
        actors = (Actor(seed + i, mailbox, shared) for i in range(TASKS))
        return sum(await asyncio.gather(*(act(actor, until) for actor in actors)), Counter())

    done, levels = Counter(), []
    with ThreadPoolExecutor(THREADS) as pool:
        for _ in range(ROUNDS):
            until = time.monotonic() + seconds / ROUNDS
            jobs = [
                pool.submit(asyncio.run, tasks(seeds.getrandbits(32), until))
                for _ in range(THREADS)
            ]
            done += sum((job.result() for job in jobs), Counter())
            mailbox.queue.clear()
            gc.collect()
            levels.append((mx.get_active_memory(), len(gc.get_objects()), host_bytes()))
    print(
        dict(done),
        "Active bytes, Python objects and host bytes after each round:",
        *levels,
        sep="\n",
    )
    growth = np.subtract(levels[-1], levels[1])
    if (growth > (1024, 3000, 4 << 20)).any():
        raise SystemExit(f"Growth: {growth}.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
