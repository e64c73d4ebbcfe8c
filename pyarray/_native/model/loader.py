"""Compiling the model at first use, and keeping it for later processes."""

import functools
import hashlib
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import threading
from contextlib import suppress
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from typing import Any, Literal, NewType, Protocol, cast

import mlx.core as mx

from pyarray._base.errors import MissingCompilerError
from pyarray._base.files import replacing
from pyarray._native import probe

_HERE = Path(__file__).parent
_MLX = Path(mx.__file__).parent
_lock = threading.Lock()

HOW_TO_INSTALL = (
    "Run `xcode-select --install`"
    if sys.platform == "darwin"
    else "Install g++ 12 or later and Python's headers (`apt install g++ python3-dev`)"
)

Graph = NewType("Graph", object)
"""A copy of a pending graph. It refers to no array."""


class Model(Protocol):
    """MLX waits for its work once memory has risen by `headroom`, or `stepwise` at each operation.

    With `all_on_metal`, operations on the CPU follow Metal's rules too.
    """

    def read(
        self, roots: list[mx.array], resident: list[mx.array], others_are_busy: bool, /
    ) -> Graph | None:
        """None if nothing is pending. BlockingIOError if a busy thread could be evaluating it."""

    def rise(self, graph: Graph, headroom: int, stepwise: bool, all_on_metal: bool, /) -> int: ...

    def explain(
        self, graph: Graph, headroom: int, stepwise: bool, all_on_metal: bool, /
    ) -> tuple[Any, ...]:
        """The fields of `pyarray._peaks.moment.Moment`."""

    def explain_inputs(
        self, graph: Graph, headroom: int, stepwise: bool, all_on_metal: bool, /
    ) -> tuple[Any, ...]:
        """The same, with every buffer that only the graph holds now, and none that it makes."""

    def roles(
        self, graph: Graph | None, arrays: list[mx.array], /
    ) -> list[Literal["result", "input", "idle"]]:
        """Whether the graph computes each array, or it or any other graph reads it, or neither."""


def load() -> Model:
    with _lock:
        model = _model_or_problem()
    if isinstance(model, str):
        raise MissingCompilerError(model)
    return model


def load_if_possible() -> Model | None:
    with suppress(MissingCompilerError):
        return load()
    return None


@functools.cache
def _model_or_problem() -> Model | str:
    kept = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    kept /= f"pyarray/model-{vars(mx)['__version__']}-{_fingerprint()}.so"
    with suppress(ImportError):
        return _import(kept)
    try:
        with tempfile.TemporaryDirectory() as folder:
            _compile(built := Path(folder, kept.name))
            with suppress(OSError):  # Then each process compiles its own.
                kept.parent.mkdir(parents=True, exist_ok=True)
                with replacing(kept) as file:
                    file.write(built.read_bytes())
            return _import(built)
    except (OSError, ImportError, subprocess.CalledProcessError) as error:
        return _explanation(error)


def _fingerprint() -> str:
    """Of the sources, and of MLX's library, since builds of MLX can share a version."""
    sources = sorted([*_HERE.glob("*.h"), *_HERE.glob("*.cpp"), _HERE.parent / "origin.h"])
    sizes = [library.stat().st_size for library in sorted(_MLX.glob("lib/libmlx.*"))]
    text = b"".join(map(Path.read_bytes, sources)) + str(sizes).encode()
    return hashlib.sha256(text).hexdigest()[:16]


def _compile(output: Path) -> None:
    """`CXX` and `CXXFLAGS` are honoured."""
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
    probe.send_origins(module.set_up(mx.array))
    return cast(Model, module)


def _explanation(error: Exception) -> str:
    lines = str(getattr(error, "stderr", None) or error).splitlines()
    cause = next((line for line in lines if "error" in line), lines[0])
    return (
        "Modelling an evaluation needs a C++ compiler, once for each version of MLX. "
        f"{HOW_TO_INSTALL}, or name a compiler in CXX. The rest of pyarray works without one. "
        f"The cause: {cause}"
    )
