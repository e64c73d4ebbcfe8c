"""Under `pyarray run --children` this folder is on PYTHONPATH, so each new Python runs this."""

import contextlib
import importlib
import importlib.util
import os
import sys

_here = os.path.dirname(__file__)
sys.path[:] = [folder for folder in sys.path if folder != _here]

# The one that this hides still runs.
_this = sys.modules.pop("sitecustomize")
try:
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
finally:
    sys.modules.setdefault("sitecustomize", _this)

with contextlib.suppress(ImportError):  # This Python may be of another environment.
    importlib.import_module("pyarray._commands.children").watch_spawned()
