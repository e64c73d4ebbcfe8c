"""What `%load_ext pyarray` and `%unload_ext pyarray` call."""

from typing import Any


def load_ipython_extension(shell: Any) -> None:
    from .magics import PyArrayMagics

    unload_ipython_extension(shell)
    shell.register_magics(PyArrayMagics)


def unload_ipython_extension(shell: Any) -> None:
    if loaded := shell.magics_manager.registry.pop("PyArrayMagics", None):
        loaded.memwatch("off")
        for kind, magics in loaded.magics.items():
            for name in magics:
                shell.magics_manager.magics[kind].pop(name, None)
