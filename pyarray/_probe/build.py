"""Compiling the probe while pip installs pyarray. Hatch loads this file, and pyarray never does.

After a change to the C code, `python pyarray/_probe/build.py` compiles it again in place.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_HERE = Path(__file__).parent
_FLAGS = ["-std=gnu11", "-O2", "-Wall", "-Wextra", "-fPIC", "-fvisibility=hidden", "-shared"]


def _system_compiler() -> list[str] | None:
    """Return a C compiler that works.

    On a Mac with no developer tools, `cc` only opens a dialog.
    """
    command = shlex.split(os.environ.get("CC") or "cc")
    try:
        if sys.platform == "darwin" and command == ["cc"]:
            subprocess.run(["xcode-select", "-p"], capture_output=True, check=True)
        subprocess.run(
            [*command, "-E", "-x", "c", "-"],
            input=b"#include <stdlib.h>",
            capture_output=True,
            check=True,
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return command


def _headers() -> Path:
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise SystemExit(
            "pyarray does not support free-threaded Python: it frees an array only while no other "
            "thread can run. Install it in a build of Python with the GIL."
        )
    folder = Path(sysconfig.get_path("include"))
    if not (folder / "Python.h").exists():
        version = sysconfig.get_python_version()
        raise SystemExit(
            f"pyarray compiles a small C extension, and Python's headers are not in {folder}. "
            f"Install python{version}-dev (Debian, Ubuntu) or python{version}-devel (Fedora), "
            "then try again."
        )
    return folder


def _compile(folder: Path) -> Path:
    """Compile the probe. `CC`, `CFLAGS` and `ARCHFLAGS` are honoured."""
    output = folder / f"_probe{sysconfig.get_config_var('EXT_SUFFIX')}"
    output.unlink(missing_ok=True)  # A running process may have it mapped.
    command = _system_compiler() or [sys.executable, "-m", "ziglang", "cc"]
    command += [*_FLAGS, "-DNDEBUG", "-isystem", str(_headers())]
    if sys.platform == "darwin":  # Python's symbols are in the executable that loads the probe.
        command += ["-undefined", "dynamic_lookup"]
    for variable in ("CFLAGS", "ARCHFLAGS"):
        command += shlex.split(os.environ.get(variable, ""))
    command += [*map(str, sorted(_HERE.glob("*.c"))), "-o", str(output)]
    if subprocess.run(command).returncode:
        raise SystemExit(f"pyarray's C extension did not compile: {shlex.join(command)}")
    return output


class ProbeHook(BuildHookInterface):  # type: ignore[type-arg]
    def dependencies(self) -> list[str]:
        _headers()  # Before anything is downloaded.
        return [] if _system_compiler() else ["ziglang>=0.13"]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        if version == "editable":
            _compile(_HERE)
        else:
            built = _compile(Path(self._folder.name))
            build_data["force_include"][str(built)] = f"pyarray/_probe/{built.name}"
            build_data.update(pure_python=False, infer_tag=True)
            # A Python that is started in the clone imports the clone, and not what was installed.
            with suppress(OSError):
                (_HERE / built.name).unlink(missing_ok=True)
                shutil.copy(built, _HERE)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()


if __name__ == "__main__":
    _compile(_HERE)
