"""Snapshots and recordings on disk: versioned JSON, checked as it is read."""

import dataclasses
import functools
import io
import json
import os
import reprlib
import stat
import types
import typing
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from pyarray._base.errors import BadFileError
from pyarray._base.files import FilePath

T = TypeVar("T")

VERSIONS = {"snapshot": 1, "recording": 2, "report": 1, "trace": 1, "estimate": 1}
MAX_BYTES = 512 << 20


def header(kind: str) -> dict[str, Any]:
    return {"format": f"pyarray.{kind}", "version": VERSIONS[kind]}


def dumps(data: object) -> str:
    def members(obj: Any) -> dict[str, Any]:
        return {key: getattr(obj, field.name) for key, field in _public(obj.__class__).items()}

    return json.dumps(data, default=members, separators=(",", ":"))


@functools.cache
def _public(cls: Any) -> dict[str, dataclasses.Field[Any]]:
    """The fields that are stored, by their key in the file."""
    return {f.metadata.get("key", f.name): f for f in dataclasses.fields(cls) if f.name[0] != "_"}


@contextmanager
def reading(path: FilePath) -> Iterator[tuple[str, dict[str, Any], Iterator[dict[str, Any]]]]:
    """The file's kind, its first JSON object, and the objects on the lines after that."""
    name = os.fspath(path)
    try:
        if not stat.S_ISREG((info := os.stat(name)).st_mode):
            raise ValueError("it is not a regular file")
        if info.st_size > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
        with open(name, "rb") as raw:
            encoding = json.detect_encoding(raw.peek(4)[:4])
            with io.TextIOWrapper(raw, encoding) as file:
                first = _first_object(file)
                yield _kind(first), first, _lines(file, name)
    except (ValueError, RecursionError) as error:
        raise BadFileError(f"Cannot read {name!r}: {error}.") from None
    except MemoryError:
        problem = "there is not enough memory. It may be damaged; if not, free some"
        raise BadFileError(f"Cannot read {name!r}: {problem}.") from None


_NOT_OURS = "it is not a pyarray snapshot or recording. Make one with `pyarray run -o FILE`"


def _first_object(file: typing.TextIO) -> Any:
    try:
        start = file.read(4096)
    except UnicodeError:
        raise ValueError(_NOT_OURS) from None
    if not start.lstrip().startswith("{"):
        raise ValueError(_NOT_OURS)
    file.seek(0)
    try:
        return json.loads(next(filter(str.strip, iter(file.readline, ""))))
    except ValueError:  # It may have been reformatted over many lines.
        file.seek(0)
    try:
        return json.load(file)
    except ValueError as error:
        raise ValueError(f"its JSON is damaged or cut off ({error})") from None


def _kind(first: dict[str, Any]) -> str:
    kind, version = str(first.get("format")).lower().removeprefix("pyarray."), first.get("version")
    if kind not in ("snapshot", "recording"):
        raise ValueError(_NOT_OURS)
    if (version := _reader(int, "version")(version)) < 1:
        raise ValueError(f"it is damaged: 'version' is {version}")
    if version > VERSIONS[kind]:
        raise ValueError(
            f"it is a {kind} of version {version}, newer than the {VERSIONS[kind]} that this "
            "pyarray reads. Upgrade pyarray"
        )
    return kind


def _lines(file: typing.TextIO, name: str) -> Iterator[dict[str, Any]]:
    broken = None
    for number, line in enumerate(iter(file.readline, ""), 2):
        if not line.strip("\0 \t\n"):
            continue
        if broken:
            raise ValueError(f"line {broken} is damaged. Delete it to read the rest")
        try:
            yield dict(json.loads(line))
        except (ValueError, TypeError):
            broken = number
    if broken:
        warnings.warn(f"The last line of {name!r} is cut off, and was left out.", stacklevel=2)


def build(cls: type[T], data: object) -> T:
    """Make a dataclass from JSON data, checking each value against its annotation."""
    hint: Any = cls
    return typing.cast(T, _reader(hint, cls.__name__.lower())(data))


@functools.cache
def _reader(hint: Any, name: str) -> Callable[[Any], Any]:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)

    def expect(value: Any, *kinds: type) -> Any:
        if type(value) not in kinds or (hint in (int, float) and not abs(value) < 2**63):
            raise ValueError(f"it is damaged: {name!r} is {reprlib.repr(value)}")
        return value

    if dataclasses.is_dataclass(hint):
        hints = typing.get_type_hints(hint)
        fields = [
            (_reader(hints[f.name], key), key, f.metadata.get("if_missing"))
            for key, f in _public(typing.cast(type, hint)).items()
        ]
        return lambda data: hint(
            *[read(expect(data, dict).get(key, missing)) for read, key, missing in fields]
        )  # type: ignore[operator]
    if origin is types.UnionType:
        return lambda value: None if value is None else _reader(parts[0], name)(value)
    if origin:
        return lambda values: origin(map(_reader(parts[0], name), expect(values, list)))
    if hint is int:  # Some tools write 3 as 3.0.
        return lambda v: expect(int(v) if type(v) is float and v.is_integer() else v, int)
    return lambda value: expect(value, hint, int if hint is float else hint)
