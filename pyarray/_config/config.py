"""The settings, and reading them from a file and the environment."""

import difflib
import json
import os
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from pyarray._base.errors import BadValueError, ConfigError
from pyarray._base.files import FilePath
from pyarray._base.text import format_bytes, parse_bytes, printable

FILE_NAME = "pyarray.config.json"
_MAX_FILE = 64 << 10
_PREFIX = "PYARRAY_"
_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


def _word(value: object) -> str:
    return str(value).strip().lower()


def _key(default: Any, allowed: str, parse: Callable[[Any], Any]) -> Any:
    """Declare a setting. `parse` returns None, or raises, for a value that is not allowed."""
    return field(default=default, metadata={"allowed": allowed, "parse": parse})


def _size(default: int | None) -> Any:
    allowed = "a size above 0, as a number of bytes or as text such as '8 GiB' or '512 MB'"
    return _key(default, allowed, lambda v: n if 0 < (n := parse_bytes(v)) < 2**62 else None)


def _flag() -> Any:
    return _key(True, "true or false", lambda value: _FLAGS.get(_word(value)))


def _choice(*words: str) -> Any:
    return _key(words[0], f"one of {', '.join(words)}", lambda v: words[words.index(_word(v))])


def _sink(value: Any) -> Any:
    is_ours = callable(value) or hasattr(value, "put_nowait")
    return value if is_ours else {"log": "log"}.get(_word(value))


@dataclass(frozen=True, kw_only=True)
class Config:
    """pyarray's settings. Making or loading one applies nothing: `configure` does."""

    device_memory: int | None = _size(None)
    memory_fill_ratio: float = _key(
        0.9,
        "a number above 0 and up to 1",
        lambda v: n if 0 < (n := float(_word(v))) <= 1 else None,
    )
    min_batch_bytes: int = _size(4096)
    max_batch_bytes: int = _size(256 << 20)
    execution_mode: Literal["auto", "prefer_gpu", "prefer_cpu", "gpu_only"] = _choice(
        "auto", "prefer_gpu", "prefer_cpu", "gpu_only"
    )
    cpu_threads: int | None = _key(
        None,
        "a whole number from 1 to 1024",
        lambda v: int(n) if 1 <= (n := float(_word(v))) <= 1024 and n.is_integer() else None,
    )
    parallel_fallback: bool = _flag()
    compile_cache: bool = _flag()
    optimization: Literal["performance", "debug", "size"] = _choice("performance", "debug", "size")
    enable_telemetry: bool = _flag()
    telemetry_sink: Any = _key("log", "'log', or from code a function or a queue", _sink)

    def __post_init__(self) -> None:
        vars(self).update(checked(vars(self).items()))
        if self.min_batch_bytes > self.max_batch_bytes:
            raise ConfigError(
                f"min_batch_bytes ({format_bytes(self.min_batch_bytes)}) is above max_batch_bytes "
                f"({format_bytes(self.max_batch_bytes)}). Lower the first or raise the second."
            )

    @classmethod
    def load(cls, path: FilePath | None = None) -> "Config":
        """Read `path`, `$PYARRAY_CONFIG` or the nearest pyarray.config.json, then `PYARRAY_*`."""
        return load(path)[0]

    @property
    def budget_bytes(self) -> int:
        """The share of the device's memory that pyarray may fill."""
        from . import device  # `pyarray run` reads the settings before MLX is imported.

        total = self.device_memory or device.memory(device.chosen(self.execution_mode))
        return max(1, int(total * self.memory_fill_ratio))


_FIELDS = {f.name: f for f in fields(Config)}


def parse_budget(size: object) -> int:
    if not (limit := parse_bytes(size)):
        raise BadValueError("A budget must be above 0 bytes. Give a size such as '8 GiB'.")
    return limit


def is_soft(*, has_size: bool, strict: bool, fit: bool, soft: bool) -> bool:
    """Whether a budget with these options only warns. A limit that nobody chose stops nothing."""
    if soft and strict:
        raise BadValueError(
            "A budget cannot be both soft and strict: a soft one goes over and warns, and a strict "
            "one refuses. Leave one of them out."
        )
    return soft or (fit and not has_size and not strict)


def checked(
    pairs: Iterable[tuple[str, Any]], where: str = "", spell: Callable[[str], str] = str
) -> dict[str, Any]:
    """Return the settings under their proper keys and in their proper types, or raise."""
    values: dict[str, Any] = {}
    for given, value in pairs:
        if (key := _word(given)) not in _FIELDS:
            (nearest,) = difflib.get_close_matches(key[:100], _FIELDS, 1, 0)
            raise ConfigError(
                f"{where}{reprlib.repr(spell(given))} is not a setting. "
                f"Did you mean {spell(nearest)!r}?"
            )
        if key in values:
            raise ConfigError(f"{where}{spell(key)} is given twice. Remove one.")
        values[key] = _parsed(_FIELDS[key], value, f"{where}{spell(key)}")
    return values


def _parsed(key: Any, value: object, label: str) -> Any:
    if key.default is None and (value is None or (type(value) is str and _word(value) == "auto")):
        return None
    try:
        if (parsed := key.metadata["parse"](value)) is not None:
            return parsed
    except (ValueError, RecursionError):
        pass
    raise ConfigError(f"{label} is {reprlib.repr(value)}, but must be {key.metadata['allowed']}.")


def load(
    path: FilePath | None = None, overrides: Mapping[str, Any] = {}
) -> tuple[Config, dict[str, str]]:
    """Return the configuration, and where each value that is not a default came from."""
    if path is None:
        nearby = (folder / FILE_NAME for folder in (Path.cwd(), *Path.cwd().parents))
        path = os.environ.get(f"{_PREFIX}CONFIG") or next(filter(os.path.lexists, nearby), None)
    values, sources = {}, {}
    if path is not None:
        name = printable(os.fspath(path))
        values = checked(_read(Path(path).expanduser(), name), f"In {name}: ")
        sources = dict.fromkeys(values, name)

    def variable(key: str) -> str:
        return _PREFIX + key.upper()

    found = ((k, v) for k, v in os.environ.items() if k.upper().startswith(_PREFIX) and v.strip())
    pairs = [(k[len(_PREFIX) :], v) for k, v in found if k != variable("config")]
    for key, value in checked(pairs, "In the environment: ", variable).items():
        values[key], sources[key] = value, f"${variable(key)}"
    try:
        return Config(**values | checked(overrides.items())), sources
    except ConfigError as error:
        if blamed := {sources[key] for key in sources.keys() - overrides if key in str(error)}:
            raise ConfigError(f"In {' and '.join(sorted(blamed))}: {error}") from None
        raise


class _Pairs(list[tuple[str, Any]]):
    """A JSON object that keeps its repeated keys."""

    def __repr__(self) -> str:
        return "an object"


def _read(path: Path, name: str) -> _Pairs:
    try:
        if not path.is_file():
            raise BadValueError("there is no such file. Check the path, or $PYARRAY_CONFIG")
        with path.open("rb") as file:
            raw = file.read(_MAX_FILE + 1)
        if len(raw) > _MAX_FILE:
            raise BadValueError(f"it is larger than the limit of {_MAX_FILE >> 10} KiB")
        text = raw.decode(json.detect_encoding(raw))
        data = json.loads(text, object_pairs_hook=_Pairs)
        if type(data) is not _Pairs:
            raise BadValueError('it must be one JSON object, such as {"device_memory": "8 GiB"}')
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"In {name}, line {error.lineno}, column {error.colno}: {error.msg}. It must be plain "
            "JSON, with double quotes and with no comments or trailing commas."
        ) from None
    except (ValueError, RecursionError, OSError) as error:
        raise ConfigError(f"Cannot read {name}: {error}.") from None
    return data
