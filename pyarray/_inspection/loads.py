"""Watching `mx.load`, to know which arrays could be read again from their files."""

import json
import os
import threading
import time
from contextlib import suppress
from typing import Any

import mlx.core as mx

from pyarray._model.interface import Model
from pyarray._probe import probe

# A write shows in a file's time only if the clock has ticked since the write before.
_TICK_SECONDS = 0.02
_MOST_REMEMBERED = 3

_load = probe.originals["load"]
_watchers: dict[object, tuple[Model, bool]] = {}
_inside = threading.local()
count = 0
"""How many files have been loaded in a way that offloading covers."""
unfit_files = dict[str, int]()
"""The sizes of the largest files that were loaded in a way that offloading does not cover."""


def watch(token: object, model: Model, *, offload: bool = False) -> None:
    """Tell the model of each array that is loaded. With `offload`, it makes stubs of them."""
    if offload:
        unfit_files.clear()
    _watchers[token] = model, offload
    probe.intercept(_load, _on_load)


def unwatch(token: object) -> None:
    if (watcher := _watchers.pop(token, None)) and not _watchers:
        probe.intercept(_load, None)
        watcher[0].forget_loaded()


def watching_model() -> Model | None:
    return next((model for model, _ in list(_watchers.values())), None)


def _on_load(*args: Any, **kwargs: Any) -> object:
    global count
    watchers, file = list(_watchers.values()), args[0] if args else None
    if getattr(_inside, "is_loading", False) or not watchers:
        return NotImplemented
    is_path = isinstance(file, str | os.PathLike)
    name = str(file if is_path else getattr(file, "name", "a file object"))
    kind = (args[1] if args[1:] else kwargs.get("format")) or name.rpartition(".")[2]
    if not (is_path and kind == "safetensors" and os.path.isfile(name)):
        with suppress(OSError, ValueError):  # MLX says what is wrong with the name.
            unfit_files[os.path.basename(name)] = os.path.getsize(name)
        for smallest in sorted(unfit_files, key=unfit_files.__getitem__)[:-_MOST_REMEMBERED]:
            unfit_files.pop(smallest, None)
        return NotImplemented
    before = os.stat(name)
    try:
        _inside.is_loading = True
        loaded = _load(*args, **kwargs)
    finally:
        _inside.is_loading = False
    arrays: Any = loaded[0] if isinstance(loaded, tuple) else loaded
    model, count = watchers[0][0], count + 1
    if any(offload for _, offload in watchers):
        _make_stubs(model, arrays, name, before)
    else:
        model.note_loaded(list(arrays.values()))
    return loaded


def _make_stubs(
    model: Model, arrays: dict[str, mx.array], name: str, before: os.stat_result
) -> None:
    """Make stubs of arrays that MLX has just loaded, and whose header it has therefore checked."""
    time.sleep(min(_TICK_SECONDS, max(0, before.st_mtime + _TICK_SECONDS - time.time())))
    with open(name, "rb") as file:
        if not os.path.samestat(before, os.fstat(file.fileno())):
            return  # Another file has taken its name, so the arrays stay MLX's own.
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        offsets = [8 + length + header[key]["data_offsets"][0] for key in arrays]
        model.make_stubs(list(arrays.values()), offsets, file.fileno(), os.fsencode(name))
