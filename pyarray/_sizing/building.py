"""Having mlx-lm build a model whose weights stay lazy."""

import copy
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map, tree_map_with_path

from pyarray._base.extras import need

from .laziness import lazily
from .model_folder import WEIGHTS

_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "model_max_length")
# Where the Hub's formats list the layers that they leave as they are.
_EXCEPTION_KEYS = ("modules_to_not_convert", "ignore", "exclude_modules")


@dataclass
class Built:
    model: Any
    context: int | None
    """The most tokens that the model's config allows."""
    notes: list[str]


def mlx_lm(module: str) -> Any:
    return need(f"mlx_lm.{module}", "estimate")


def arrays_in(tree: object) -> list[mx.array]:
    leaves = tree_flatten(tree, destination={})
    return [leaf for leaf in dict(leaves).values() if isinstance(leaf, mx.array)]


def handles(tree: object) -> list[mx.array]:
    """Return new objects for the tree's arrays, which keep their data if those are overwritten."""
    return [copy.copy(array) for array in arrays_in(tree)]


def blank(array: mx.array) -> mx.array:
    """Return a pending array of the same shape and dtype, with next to no graph."""
    return mx.zeros(array.shape, array.dtype)


def build(folder: Path, bits: int | None) -> Built:
    """Build the model in a folder. With `bits`, quantize it as `mlx_lm.convert` would."""
    utils, has_weights = mlx_lm("utils"), any(folder.glob(WEIGHTS))
    with lazily():
        notes: list[str] = []
        if has_weights:
            model, config = utils.load_model(folder, lazy=True)
        else:
            model, config, notes = _from_config(folder)
        if bits:
            utils.dequantize_model(model)
            _cast(model, _setting(config, "torch_dtype"))
            utils.quantize_model(model, {}, None, bits)
        if bits or not has_weights:  # It would be loaded as it now is.
            model.update(tree_map(blank, model.parameters()))
    context = _setting(config, *_LENGTH_KEYS)
    return Built(model.eval(), context if isinstance(context, int) and context > 0 else None, notes)


def _setting(config: dict[str, Any], *keys: str) -> Any:
    places = [config.get("text_config") or {}, config]
    return next((place[key] for place in places for key in keys if place.get(key)), None)


def _cast(model: Any, dtype: str | None) -> None:
    may_cast = getattr(model, "cast_predicate", lambda path: True)

    def cast(path: str, array: mx.array) -> mx.array:
        is_float = mx.issubdtype(array.dtype, mx.floating)
        return array.astype(getattr(mx, dtype or "")) if is_float and may_cast(path) else array

    if dtype in mlx_lm("convert").MODEL_CONVERSION_DTYPES:
        model.update(tree_map_with_path(cast, model.parameters()))


def _from_config(folder: Path) -> tuple[Any, dict[str, Any], list[str]]:
    """Build a model that has no weights. Return it, its config, and notes on what was assumed.

    mlx-lm's loader would learn the dtypes, and most of what is quantized, from the weights.
    """
    utils, notes = mlx_lm("utils"), []

    def with_no_weights_to_mend(config: dict[str, Any]) -> tuple[type, type]:
        model, arguments = utils._get_classes(config)
        return type(model.__name__, (model,), {"sanitize": lambda _, weights: weights}), arguments

    is_converted = utils.load_config(folder).get("quantization")
    model, config = utils.load_model(
        folder, lazy=True, strict=False, get_model_classes=with_no_weights_to_mend
    )
    dtype = _setting(config, "dtype", "torch_dtype")
    if dtype not in mlx_lm("convert").MODEL_CONVERSION_DTYPES:
        dtype = "bfloat16"
        notes.append("The config gives no dtype, so the weights are taken to be bfloat16.")
    _cast(model, dtype)
    if how := config.get("quantization"):
        chooses = _as_converted(model, how) if is_converted else _as_published(model, folder)
        mode = how.get("mode", "affine")
        utils.quantize_model(
            model, {}, how["group_size"], how["bits"], mode, quant_predicate=chooses
        )
        if not is_converted:
            notes.append("Which layers are quantized is a guess. The model's name or folder tells.")
    return model, config, notes


def _as_converted(model: Any, how: dict[str, Any]) -> Any:
    usual = getattr(model, "quant_predicate", None) or (lambda path, layer: True)
    return lambda path, layer: how[path] if path in how else usual(path, layer)


def _as_published(model: Any, folder: Path) -> Any:
    """Return a test for which modules a published quantized format has quantized.

    Such formats quantize what is in the repeated layers, less the exceptions that they list.
    """
    how = _setting(mlx_lm("utils").load_config(folder), "quantization_config") or {}
    listed = [pattern for key in _EXCEPTION_KEYS for pattern in how.get(key) or ()]
    inner = {id(module) for layer in model.layers for module in layer.modules()}
    return lambda path, layer: (
        id(layer) in inner and not any(fnmatch(f".{path}.", f"*.{each}.*") for each in listed)
    )
