"""Turning a folder, a config or a name on the Hub into a folder that mlx-lm can load."""

import functools
import json
import os
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatchcase
from http import HTTPStatus
from pathlib import Path
from typing import Any

from pyarray._base.errors import BadFileError, BadValueError
from pyarray._base.extras import need

WEIGHTS = "model*.safetensors"
NOT_MLX_LM = (
    "If it is not a model of mlx-lm's, measure the program that uses it with `pyarray run`."
)
_CONFIG, _INDEX = "config.json", "model.safetensors.index.json"
_COUNT_OF_SHARDS = re.compile(r"-\d+-of-(\d+)\.")
# Where NVIDIA's exports say how they are quantized.
_SECOND_CONFIG = "hf_quant_config.json"
# A config that names each layer of the largest models is a few megabytes.
_MOST_CONFIG_BYTES = 16 << 20
_REQUESTS_AT_ONCE = 8
_MOST_LAYERS, _COUNTS_LAYERS = 1024, re.compile(r"(n|num)_(\w+_)?layers?")


def gather(name: str, folder: Path) -> None:
    """Fill an empty folder. Weights are links, or files that have their headers alone."""
    path = Path(name).expanduser()
    if not name or not (os.path.lexists(path) or _is_hub_name(name)):
        raise BadFileError(
            f"There is no file or folder {name!r}. Give a model's folder, its config.json, or its "
            "name on the Hugging Face Hub."
        )
    if os.path.lexists(path):
        _from_disk(path / _CONFIG if path.is_dir() else path, folder)
    elif downloaded := _downloaded(name):
        _from_disk(downloaded, folder)
    else:
        _from_hub(name, folder)


def _is_hub_name(name: str) -> bool:
    try:
        need("huggingface_hub.utils", "estimate").validate_repo_id(name)
    except ValueError:
        return False
    return not name.lower().endswith(".json")


def _from_disk(config: Path, folder: Path) -> None:
    """Fill the folder from a config on disk, and from the weights beside it.

    A config of another name than usual is taken to be for another model than those weights.
    """
    _copy_config(config, folder / _CONFIG)
    if config.name.lower() != _CONFIG:
        return
    if (second := config.with_name(_SECOND_CONFIG)).exists():
        _copy_config(second, folder / _SECOND_CONFIG)
    for weights in config.parent.glob(WEIGHTS):
        (folder / weights.name).symlink_to(weights.absolute())


def _copy_config(source: Path, target: Path) -> None:
    """Copy a config as the plain JSON that mlx-lm reads."""
    try:
        if not source.is_file():
            raise ValueError("there is no such file")
        if source.stat().st_size > _MOST_CONFIG_BYTES:
            raise ValueError(f"it is larger than the limit of {_MOST_CONFIG_BYTES >> 20} MiB")
        config = json.loads(source.read_bytes(), object_hook=_within_limits)
        if not isinstance(config, dict) or (target.name == _CONFIG and "model_type" not in config):
            raise ValueError("it has no model_type")
    except (ValueError, RecursionError) as error:
        problem = f"Cannot read {str(source)!r} as a model's config: {error}."
        way_out = "Give a config.json, or the folder that has it."
        raise BadFileError(f"{problem} {way_out} {NOT_MLX_LM}") from None
    if "model_file" in config:
        raise BadValueError(
            "This model is defined by code of its own, which pyarray never runs. Load it with "
            "lazy=True if you trust it, and call pa.estimate on its result."
        )
    target.write_text(json.dumps(config))


def _within_limits(settings: dict[str, Any]) -> dict[str, Any]:
    for key, value in settings.items():
        if isinstance(value, int) and value > _MOST_LAYERS and _COUNTS_LAYERS.fullmatch(key):
            raise ValueError(f"its {key} is past the limit of {_MOST_LAYERS:,}")
    return settings


def _downloaded(name: str) -> Path | None:
    """Return the model's config in the Hub's cache, if all of its weights are there too."""
    config = need("huggingface_hub", "estimate").try_to_load_from_cache(name, _CONFIG)
    return Path(config) if isinstance(config, str) and _is_whole(Path(config).parent) else None


def _is_whole(folder: Path) -> bool:
    """Whether a download has ended, as far as the names of its weights and its index tell.

    mlx-lm never reads the index. Many converted models have that of their source, which names
    other files than their own.
    """
    present = {file.name for file in folder.glob(WEIGHTS) if file.exists()}
    counts = Counter(int(found[1]) for name in present if (found := _COUNT_OF_SHARDS.search(name)))
    indexed = set[str]()
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # It is no index.
        names = json.loads((folder / _INDEX).read_bytes())["weight_map"].values()
        indexed = set(filter(_is_weights, names))
    lacks_indexed = indexed & present and indexed - present
    return bool(present) and not lacks_indexed and all(n >= total for total, n in counts.items())


def _is_weights(path: str) -> bool:
    return "/" not in path and fnmatchcase(path, WEIGHTS)


def _from_hub(name: str, folder: Path) -> None:
    hub, utils = need("huggingface_hub", "estimate"), need("huggingface_hub.utils", "estimate")
    utils.disable_progress_bars()
    utils.logging.set_verbosity_error()
    api = hub.HfApi()
    # In the user's cache, part of a newer revision would hide an older one that is whole.
    download = functools.partial(api.hf_hub_download, cache_dir=folder / "cache")
    try:
        # With no network this fails at once, where a download keeps trying for half a minute.
        hub.get_hf_file_metadata(hub.hf_hub_url(name, _CONFIG))
        files = [file.rfilename for file in api.model_info(name).siblings]
        if not (weights := list(filter(_is_weights, files))):
            raise BadValueError(_no_weights(name))
        for config in {_CONFIG, _SECOND_CONFIG}.intersection(files):
            _copy_config(Path(download(name, config)), folder / config)
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            read_header = functools.partial(api.parse_safetensors_file_metadata, name)
            shards = list(pool.map(read_header, weights))
    except (BadFileError, BadValueError):
        raise
    except Exception as error:  # Those of a failed connection have no base in common.
        raise BadValueError(_explanation(name, error)) from None
    _write_headers({key: each for shard in shards for key, each in shard.tensors.items()}, folder)


def _no_weights(name: str) -> str:
    return (
        f"{name} has no {_CONFIG} with weights in safetensors named {WEIGHTS}, which is what "
        f"mlx-lm loads. {NOT_MLX_LM}"
    )


def _explanation(name: str, error: Exception) -> str:
    errors = need("huggingface_hub.errors", "estimate")
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated. Accept its terms on the Hub, and then run `hf auth login`."
    if isinstance(error, errors.SafetensorsParsingError):
        return f"{name} has weights that are not valid safetensors. Choose another conversion."
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    if response is None:
        return (
            f"Cannot reach the Hugging Face Hub for {name}. Check the network, or give a model's "
            "folder or its config.json."
        )
    if response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
        return (
            "The Hugging Face Hub's rate limit was reached (status 429). Wait a few minutes, or "
            "run `hf auth login` for a higher limit."
        )
    if (
        isinstance(error, errors.EntryNotFoundError)
        and response.status_code == HTTPStatus.NOT_FOUND
    ):
        return _no_weights(name)
    if not response.is_client_error:
        return f"The Hugging Face Hub failed with status {response.status_code}. Try again later."
    return (
        f"{name} is no folder here, and the Hub has no such model (status "
        f"{response.status_code}). Check the name. For a private one, run `hf auth login`."
    )


def _write_headers(tensors: dict[str, Any], folder: Path) -> None:
    """Write weights that have a header and no data.

    MLX checks that each tensor is within the file. All lie in one hole, which takes no disk.
    """
    sizes = {key: each.data_offsets[1] - each.data_offsets[0] for key, each in tensors.items()}
    entries = {
        key: {"dtype": each.dtype, "shape": each.shape, "data_offsets": [0, sizes[key]]}
        for key, each in tensors.items()
    }
    header = json.dumps(entries).encode()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + max(sizes.values(), default=0))
