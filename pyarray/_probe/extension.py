"""Loading the probe's C extension, which needs no MLX."""

import os

try:
    from . import _probe as compiled
except ImportError as error:
    import sysconfig

    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        problem = "pyarray does not support free-threaded Python. Use a build with the GIL."
    else:
        above = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
        problem = f"The pyarray in {above} has no C extension for this Python. " + (
            "It is a clone: run `pip install .` there, or start Python in another folder."
            if os.path.exists(os.path.join(above, "pyproject.toml"))
            else "Run `pip install --force-reinstall` with the path or URL that it came from."
        )
    raise ImportError(problem) from error

__all__ = ["compiled"]
