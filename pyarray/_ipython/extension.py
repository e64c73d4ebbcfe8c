"""What `%load_ext pyarray` and `%unload_ext pyarray` call."""

from typing import Any


def load_ipython_extension(shell: Any) -> None:
    from .budgets import BudgetMagics
    from .magics import PyArrayMagics

    unload_ipython_extension(shell)
    shell.register_magics(PyArrayMagics, BudgetMagics)


def unload_ipython_extension(shell: Any) -> None:
    for class_name in ("PyArrayMagics", "BudgetMagics"):
        if loaded := shell.magics_manager.registry.pop(class_name, None):
            loaded.end()
            for kind, magics in loaded.magics.items():
                for name in magics:
                    shell.magics_manager.magics[kind].pop(name, None)
