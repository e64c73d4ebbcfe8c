"""Compiling the model at first use, and keeping it for later processes."""

import functools
import hashlib
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import threading
import warnings
from contextlib import suppress
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from typing import cast

import mlx.core as mx

from pyarray._base.errors import KNOWN_MLX, NoModelError, WeightError
from pyarray._base.files import replacing
from pyarray._probe import probe

from .interface import Model
from .known_operations import drop_misread_rules

_HERE = Path(__file__).parent
_MLX = Path(mx.__file__).parent
_VERSION = vars(mx)["__version__"]
_lock = threading.Lock()

has_stubs = False
"""Whether a budget has offloaded in this process. Only the model knows a stub's memory."""

HOW_TO_INSTALL = (
    "Run `xcode-select --install`"
    if sys.platform == "darwin"
    else "Install g++ 12 or later and Python's headers (`apt install g++ python3-dev`)"
)

_OLDEST_COMPILER = (
    "Xcode 15 or its Command Line Tools" if sys.platform == "darwin" else "g++ 12 or clang++ 16"
)

# What a compiler says when it lacks a header of its own or of Python's, or is too old for C++20.
_UNFIT_COMPILER = re.compile(r"No such file|file not found|unrecognized|invalid value")


def load() -> Model:
    with _lock:
        model = _model_or_problem()
    if isinstance(model, str):
        raise NoModelError(model)
    return model


def load_if_possible() -> Model | None:
    with suppress(NoModelError):
        return load()
    return None


def load_for(arrays: int, least: int = 20_000) -> Model | None:
    """Return the model if there are so many arrays that its speed is worth compiling it.

    It is also returned if any of them could be a stub.
    """
    return load_if_possible() if arrays > least or has_stubs else None


def problem() -> str | None:
    """Return why there is no model, and what to do about it."""
    try:
        load()
    except NoModelError as error:
        return str(error)
    return None


def warn_if_missing(left_out: str, stacklevel: int = 3) -> None:
    if cause := problem():
        warnings.warn(f"pyarray: {left_out}. {cause}", RuntimeWarning, stacklevel=stacklevel)


@functools.cache
def _model_or_problem() -> Model | str:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pyarray")
    stem = f"model-{_VERSION}-{_fingerprint()}"
    for kept in cache.glob(f"{stem}-*.so"):
        with suppress(OSError, ImportError):
            # Loading a library that is cut short would kill the process.
            if kept.name == _name(stem, kept.read_bytes()):
                return _import(kept)
        with suppress(OSError):
            kept.unlink()
    try:
        with tempfile.TemporaryDirectory() as folder:
            _compile(built := Path(folder, "model.so"))
            model, content = _import(built), built.read_bytes()
    except (OSError, ImportError, subprocess.CalledProcessError) as error:
        return _explanation(error)
    with suppress(OSError):  # Then each process compiles its own.
        cache.mkdir(parents=True, exist_ok=True)
        with replacing(cache / _name(stem, content)) as file:
            file.write(content)
    return model


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _name(stem: str, content: bytes) -> str:
    return f"{stem}-{_digest(content)}.so"


def _fingerprint() -> str:
    """Return a hash of the sources and of MLX's library, whose version may not be unique."""
    shared = [_HERE.parent / "_probe" / name for name in ("origin.h", "instance.h")]
    sources = sorted([*_HERE.rglob("*.h"), *_HERE.glob("*.cpp"), *shared])
    sizes = [library.stat().st_size for library in sorted(_MLX.glob("lib/libmlx.*"))]
    return _digest(b"".join(map(Path.read_bytes, sources)) + str(sizes).encode())


def _compile(output: Path) -> None:
    """Compile the model. `CXX` and `CXXFLAGS` are honoured."""
    command = shlex.split(os.environ.get("CXX") or "c++")
    if sys.platform == "darwin":
        if command == ["c++"]:  # With no developer tools, it would open a dialog that offers them.
            subprocess.run(["xcode-select", "-p"], capture_output=True, text=True, check=True)
        command += ["-undefined", "dynamic_lookup"]
    command += ["-std=c++20", "-O1", "-Wall", "-Wextra", "-DNDEBUG", "-fPIC", "-shared"]
    command += ["-fvisibility=hidden", "-fno-strict-aliasing"]
    command += ["-isystem", str(_MLX / "include"), "-isystem", sysconfig.get_path("include")]
    command += shlex.split(os.environ.get("CXXFLAGS", ""))
    command += [str(_HERE / "module.cpp"), f"-L{_MLX / 'lib'}", "-lmlx", "-o", str(output)]
    command += ["-Xlinker", "-rpath", "-Xlinker", str(_MLX / "lib")]
    if os.isatty(2):
        os.write(2, b"pyarray: compiling its model of this MLX, once.\n")
    subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=True
    )


def _import(path: Path) -> Model:
    loader = ExtensionFileLoader("_model", str(path))
    module = loader.create_module(ModuleSpec("_model", loader, origin=str(path)))
    sys.modules.pop("_model", None)
    probe.send_origins(module.set_up(array_type=mx.array, weight_error=WeightError))
    model = cast(Model, module)
    if _VERSION != KNOWN_MLX:
        probe.quietly(functools.partial(drop_misread_rules, model))
    return model


def _explanation(error: Exception) -> str:
    lines = str(getattr(error, "stderr", None) or error).splitlines()
    cause = next((line for line in lines if "error:" in line), lines[0])
    is_refused = isinstance(error, subprocess.CalledProcessError) and "error:" in cause
    is_unfit = _UNFIT_COMPILER.search(cause) and "mlx/" not in cause.partition("error:")[2]
    is_macs_stub = "xcode-select" in cause or "xcrun" in cause
    has_run = isinstance(error, ImportError) or (is_refused and not is_unfit and not is_macs_stub)
    if not has_run:
        return (
            f"Reading graphs needs a C++ compiler, once for each version of MLX. {HOW_TO_INSTALL}, "
            f"or name a compiler in CXX. The oldest that works is {_OLDEST_COMPILER}. "
            f"The cause: {cause}"
        )
    if _VERSION == KNOWN_MLX:
        return (
            "This C++ compiler cannot build pyarray's reader of graphs. The oldest that works is "
            f"{_OLDEST_COMPILER}. Update it, or name another in CXX. The cause: {cause}"
        )
    return (
        f"pyarray's reader of graphs does not compile against MLX {_VERSION}. Upgrade pyarray, or "
        f"install mlx {KNOWN_MLX}. The compiler must be no older than {_OLDEST_COMPILER}. "
        f"The cause: {cause}"
    )
