"""Saving and exporting offloaded weights, which MLX would want in memory all at once."""

import io
import json
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import mlx.core as mx
from mlx.utils import tree_map

from pyarray._arrays import dependents
from pyarray._base.files import replacing
from pyarray._model.interface import Model
from pyarray._probe import probe

_SUFFIX = ".safetensors"
_save = probe.originals["save_safetensors"]


def begin(model: Model) -> None:
    """Intercept these calls from now on, since stubs outlive their budget."""
    dependents.guard()  # Or else exporting has a hook only while the probe is armed.
    probe.intercept(_save, partial(_on_save, model))
    for export in (probe.originals["export_function"], probe.originals["exporter"]):
        probe.intercept(export, partial(_on_export, model, export))


def _on_save(model: Model, *args: Any, **kwargs: Any) -> object:
    given = dict(zip(("file", "arrays", "metadata"), args, strict=False)) | kwargs
    file, arrays = given.pop("file", None), given.pop("arrays", None)
    is_path = isinstance(file, str | Path)
    is_usual = isinstance(arrays, dict) and all(map(probe.is_array, arrays.values()))
    if not (is_usual and (is_path or hasattr(file, "write")) and model.offloaded()["is_active"]):
        return NotImplemented
    header, order = probe.quietly(partial(_header, arrays, given))
    mx.eval(arrays)
    # A file is replaced and never written over, since weights may still be read from it.
    path = str(file).removesuffix(_SUFFIX) + _SUFFIX
    with replacing(path) if is_path else nullcontext(file) as out:
        out.write(header)
        for name in order:
            _write(model, arrays[name], out)
    return None


def _header(arrays: dict[str, mx.array], options: dict[str, Any]) -> tuple[bytes, list[str]]:
    """Return the header that MLX would write, and the order that it would give the arrays.

    MLX writes a file of single elements under the same names, and this puts in the real sizes.
    """
    draft = io.BytesIO()
    elements = {name: mx.zeros(1, array.dtype, stream=mx.cpu) for name, array in arrays.items()}
    _save(draft, elements, **options)
    draft.seek(0)
    header, offset = json.loads(draft.read(int.from_bytes(draft.read(8), "little"))), 0
    order = sorted(arrays, key=lambda name: header[name]["data_offsets"])
    for name in order:
        span = [offset, offset := offset + arrays[name].nbytes]
        header[name] |= {"shape": arrays[name].shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    return len(text).to_bytes(8, "little") + text, order


def _write(model: Model, array: mx.array, out: BinaryIO) -> None:
    if array.size:
        mx.eval(dense := mx.contiguous(probe.quietly(partial(model.stand_in, array))))
        out.write(memoryview(dense))  # type: ignore[arg-type]


class _WithConstants:
    """Wraps a function that is being exported, so that its weights are constants."""

    def __init__(self, model: Model, function: Callable[..., Any], *, to_file: bool) -> None:
        self._model, self._function, self._to_file = model, function, to_file

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        results = self._function(*args, **kwargs)
        leaves = list[Any]()
        tree_map(leaves.append, results)
        arrays = list(filter(probe.is_array, leaves))
        copies = iter(probe.quietly(partial(self._model.with_constants, arrays, self._to_file)))
        return tree_map(lambda leaf: next(copies) if probe.is_array(leaf) else leaf, results)


def _on_export(model: Model, export: Callable[..., Any], /, *args: Any, **kwargs: Any) -> object:
    function: Any = args[1] if args[1:] else kwargs.get("fun")
    is_wrapped = isinstance(function, _WithConstants)
    if is_wrapped or not callable(function) or not model.offloaded()["weights_bytes"]:
        return NotImplemented
    wrapped = _WithConstants(model, function, to_file=bool(args) and not callable(args[0]))
    if args[1:]:
        return export(args[0], wrapped, *args[2:], **kwargs)
    return export(*args, **kwargs | {"fun": wrapped})
