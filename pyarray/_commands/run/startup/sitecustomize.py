"""Under `pyarray run --children` this folder is on PYTHONPATH, so each new Python runs this.

It imports nothing at the top, since that could hide one of the program's own modules.
"""

import os
import sys


def _programs_folder() -> str:
    """Return the folder that Python is about to put first on `sys.path`."""
    script = sys.argv[0]
    if script in ("", "-", "-c", "-m"):
        return ""
    return script if os.path.isdir(script) else os.path.dirname(os.path.realpath(script))


def _watch() -> None:
    from pyarray._base import imports

    with imports.apart():
        from pyarray._commands.run.children import watch_spawned

        watch_spawned()
    imports.step_aside(_programs_folder())


sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]

# The one that this hides still runs.
_this = sys.modules.pop("sitecustomize")
try:
    import sitecustomize  # type: ignore[import-not-found]  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _this)

try:  # noqa: SIM105
    _watch()
except ImportError:  # This Python may be of another environment.
    pass
