"""Finding the script behind a name such as `mlx_lm.lora`. Importing this imports no MLX."""

import os
import re
import shutil
import sys
import sysconfig

from pyarray._base.errors import BadValueError

# pip starts a script through sh if the path of its Python is long or has a space.
_SHEBANG = re.compile(
    rb"""\#!(?:/bin/sh\r?\n'''exec')?[ \t]*(?:\S*env[ \t]+(?:-S[ \t]*)?)?["']?"""
    rb"""(?P<folder>[^\n"']*/)?python[\d.]*(?![\w/-])"""
)
_START_BYTES = 4096


def script_for(target: str, *, may_be_a_size: bool = False) -> str:
    """Return the target if it exists, as `python` would, or else the command of that name."""
    if os.path.exists(target) or os.sep in target:
        os.stat(target)
        return target
    # The environment that pyarray is in need not be activated.
    command = shutil.which(target) or shutil.which(target, path=sysconfig.get_path("scripts"))
    if not command:
        problem = f"There is no file {target!r}, and no such command on PATH."
        if may_be_a_size:
            problem += " Nor is it a size for --budget, such as '8 GiB'."
        raise BadValueError(f"{problem} For a module, write pyarray run -m MODULE.")
    with open(command, "rb") as file:
        shebang = _SHEBANG.match(file.read(_START_BYTES))
    if not shebang:
        raise BadValueError(
            f"{command} is not a Python script. pyarray run takes the place of `python`: name a "
            "script, a command that pip installed, or -m MODULE."
        )
    home = os.path.dirname(os.path.dirname(os.fsdecode(shebang["folder"] or b"")))
    if os.path.isfile(f"{home}/pyvenv.cfg") and not os.path.samefile(home, sys.prefix):
        raise BadValueError(
            f"{command} belongs to another environment, {home}. Install pyarray there."
        )
    return command
