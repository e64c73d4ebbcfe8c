"""Snapshots and recordings on disk: versioned JSON, checked as it is read."""

import dataclasses
import enum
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
from pyarray._base.paths import Path, Step, StepKind, texts

T = TypeVar("T")

VERSIONS = {"snapshot": 1, "recording": 2, "report": 1, "trace": 1, "estimate": 1}
MAX_BYTES = 512 << 20
_STEP_KINDS = {kind.value: kind for kind in StepKind}

Upgrade = Callable[[type, dict[str, Any]], dict[str, Any]]
"""A function that turns a dataclass's JSON from any release into what this release writes."""


def header(kind: str) -> dict[str, Any]:
    return {"format": f"pyarray.{kind}", "version": VERSIONS[kind]}


def in_files(key: str, *, as_text: str = "") -> dict[str, object]:
    """Return the metadata of a field that files have under `key`, and `--json` reports leave out.

    With `as_text`, both also have the field's path under that key, as a string for each step.
    """
    return {"key": key, "only_in_files": True, "text": as_text}


def dumps(data: object, *, for_file: bool = True) -> str:
    """Return records as one line of JSON: for a file, or else for a `--json` report."""

    def members(obj: Any) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, field in _stored_fields(obj.__class__).items():
            value = getattr(obj, field.name)
            if text_key := field.metadata.get("text"):
                found[text_key] = texts(value)
            if for_file or not field.metadata.get("only_in_files"):
                found[key] = list(map(_step_as_json, value)) if field.type is Path else value
        return found

    return json.dumps(data, default=members, separators=(",", ":"))


@functools.cache
def _stored_fields(cls: Any) -> dict[str, dataclasses.Field[Any]]:
    """Return the fields of a dataclass that a file has, by their key there."""
    fields = {field.metadata.get("key", field.name): field for field in dataclasses.fields(cls)}
    return {key: field for key, field in fields.items() if key[0] != "_"}


def _step_as_json(step: Step) -> list[object]:
    if step.unit:
        return [step.kind, list(map(_step_as_json, step.unit))]
    return [step.kind, step.name, step.function] if step.function else [step.kind, step.name]


def _step_from_json(data: object, *, may_repeat: bool = True) -> Step:
    match data:
        case Step():  # An upgrade has made it.
            return data
        case [StepKind.REPEAT, list(unit)] if may_repeat:
            steps = (_step_from_json(each, may_repeat=False) for each in unit)
            return Step(StepKind.REPEAT, unit=tuple(steps))
        case [StepKind.VARIABLE, str(name), str(function)]:
            return Step(StepKind.VARIABLE, name, function)
        case [str(kind), str(name)] if kind in _STEP_KINDS:
            return Step(_STEP_KINDS[kind], name)
    raise ValueError(f"it is damaged: a step of a path is {reprlib.repr(data)}")


@contextmanager
def reading(path: FilePath) -> Iterator[tuple[str, dict[str, Any], Iterator[dict[str, Any]]]]:
    """Open a file, and give its kind, its first JSON object, and the objects on later lines."""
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
    if (version := _reader(int, "version")(version, _as_it_is)) < 1:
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


def _as_it_is(cls: type, data: dict[str, Any]) -> dict[str, Any]:
    return data


def build(cls: type[T], data: object, upgrade: Upgrade = _as_it_is) -> T:
    """Make a dataclass from JSON data, checking each value against its annotation."""
    hint: Any = cls
    return typing.cast(T, _reader(hint, cls.__name__.lower())(data, upgrade))


@functools.cache
def _reader(hint: Any, name: str) -> Callable[[Any, Upgrade], Any]:
    """Return the function that checks and converts a JSON value of this type. Errors use `name`."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)

    def damaged(value: object) -> ValueError:
        return ValueError(f"it is damaged: {name!r} is {reprlib.repr(value)}")

    def expect(value: Any, *kinds: type) -> Any:
        if type(value) not in kinds or (hint in (int, float) and not abs(value) < 2**63):
            raise damaged(value)
        return value

    if dataclasses.is_dataclass(hint):
        cls, hints = typing.cast(type, hint), typing.get_type_hints(hint)
        stored = _stored_fields(cls).items()
        fields = [(f.name, _reader(hints[f.name], key), key) for key, f in stored if f.init]

        def read_record(data: object, upgrade: Upgrade) -> object:
            current = upgrade(cls, expect(data, dict))
            return cls(**{field: read(current.get(key), upgrade) for field, read, key in fields})

        return read_record
    if origin is types.UnionType:
        return lambda v, upgrade: None if v is None else _reader(parts[0], name)(v, upgrade)
    if origin:
        read = _reader(parts[0], name)
        return lambda values, upgrade: origin([read(v, upgrade) for v in expect(values, list)])
    if hint is Step:
        return lambda value, _: _step_from_json(value)
    if issubclass(hint, enum.Enum):
        members = {member.value: member for member in hint}

        def read_member(value: object, _: Upgrade) -> object:
            if expect(value, str) not in members:
                raise damaged(value)
            return members[value]

        return read_member
    if hint is int:  # Some tools write 3 as 3.0.
        return lambda v, _: expect(int(v) if type(v) is float and v.is_integer() else v, int)
    return lambda value, _: expect(value, hint, int if hint is float else hint)
