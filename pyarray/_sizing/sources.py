"""Turning a folder, a config or a name on the Hub into a folder that mlx-lm can load."""

import functools
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from pyarray._base.errors import BadFileError, BadValueError
from pyarray._base.extras import need

WEIGHTS = "model*.safetensors"
_CONFIG = "config.json"
# Where NVIDIA's exports say how they are quantized.
_SECOND_CONFIG = "hf_quant_config.json"
# A config that names each layer of the largest models is a few megabytes.
_MOST_CONFIG_BYTES = 16 << 20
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
    """A config of another name is taken to be of another model than the weights beside it."""
    _copy_config(config, folder / _CONFIG)
    if config.name.lower() != _CONFIG:
        return
    if (second := config.with_name(_SECOND_CONFIG)).exists():
        _copy_config(second, folder / _SECOND_CONFIG)
    for weights in config.parent.glob(WEIGHTS):
        (folder / weights.name).symlink_to(weights.absolute())


def _copy_config(source: Path, target: Path) -> None:
    """As the plain JSON that mlx-lm reads."""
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
        raise BadFileError(f"{problem} Give a config.json, or the folder that has it.") from None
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
    """Its config, if the Hub's cache has all of its weights."""
    config = need("huggingface_hub", "estimate").try_to_load_from_cache(name, _CONFIG)
    if not isinstance(config, str):
        return None
    folder, files = Path(config).parent, {"model.safetensors"}
    if (index := folder / "model.safetensors.index.json").exists():
        files = set(json.loads(index.read_bytes())["weight_map"].values())
    return Path(config) if all((folder / file).exists() for file in files) else None


def _from_hub(name: str, folder: Path) -> None:
    hub, utils = need("huggingface_hub", "estimate"), need("huggingface_hub.utils", "estimate")
    utils.disable_progress_bars()
    utils.logging.set_verbosity_error()
    api = hub.HfApi()
    # In the user's cache, part of a newer revision would hide an older one that is whole.
    api.hf_hub_download = functools.partial(api.hf_hub_download, cache_dir=folder / "cache")
    try:
        # With no network this fails at once, where a download keeps trying for half a minute.
        hub.get_hf_file_metadata(hub.hf_hub_url(name, _CONFIG))
        _copy_config(Path(api.hf_hub_download(name, _CONFIG)), folder / _CONFIG)
        with suppress(OSError, hub.errors.EntryNotFoundError):
            _copy_config(Path(api.hf_hub_download(name, _SECOND_CONFIG)), folder / _SECOND_CONFIG)
        shards = api.get_safetensors_metadata(name).files_metadata.values()
    except (BadFileError, BadValueError):
        raise
    except Exception as error:  # Those of a failed connection have no base in common.
        raise BadValueError(_explanation(name, error)) from None
    _write_headers({key: each for shard in shards for key, each in shard.tensors.items()}, folder)


def _explanation(name: str, error: Exception) -> str:
    errors = need("huggingface_hub.errors", "estimate")
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated. Accept its terms on the Hub, and then run `hf auth login`."
    if isinstance(error, errors.NotASafetensorsRepoError | errors.SafetensorsParsingError):
        return f"{name} has no weights that mlx-lm could load. Choose a model in safetensors."
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    if response is None:
        return (
            f"Cannot reach the Hugging Face Hub for {name}. Check the network, or give a model's "
            "folder or its config.json."
        )
    if not response.is_client_error:
        return f"The Hugging Face Hub failed with status {response.status_code}. Try again later."
    return (
        f"{name} is no folder here, and the Hub has no such model in safetensors (status "
        f"{response.status_code}). Check the name. For a private one, run `hf auth login`."
    )


def _write_headers(tensors: dict[str, Any], folder: Path) -> None:
    """MLX checks that each tensor is within the file. All lie in one hole, which takes no disk."""
    sizes = {key: each.data_offsets[1] - each.data_offsets[0] for key, each in tensors.items()}
    entries = {
        key: {"dtype": each.dtype, "shape": each.shape, "data_offsets": [0, sizes[key]]}
        for key, each in tensors.items()
    }
    header = json.dumps(entries).encode()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + max(sizes.values(), default=0))
