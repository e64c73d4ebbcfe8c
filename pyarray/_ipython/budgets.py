"""`%budget` and `%%budget`: the budgets of `pyarray run`, for a notebook's cells."""

# mypy: allow-untyped-calls, allow-untyped-decorators

from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class
from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring

from pyarray._base.errors import BadValueError
from pyarray._base.text import format_bytes
from pyarray._budget.guard import Guard, budget

from .source import compiled

_FLAGS = "strict", "soft", "fit", "chunk", "offload"


@magics_class
class BudgetMagics(Magics):
    _guard: Guard | None = None

    @magic_arguments()
    @argument("size", nargs="*", metavar="SIZE", help="such as 8 GiB, or off")
    @argument("--budget", nargs="*", metavar="SIZE", help="the same, as `pyarray run` has it")
    @argument("--strict", action="store_true", help="refuse an evaluation that would go over")
    @argument("--soft", action="store_true", help="never raise, and only warn")
    @argument("--fit", action="store_true", help="plan each evaluation to fit: same results")
    @argument("--chunk", action="store_true", help="as --fit, and compute in pieces")
    @argument("--offload", action="store_true", help="as --fit, and leave weights in their files")
    @line_cell_magic
    def budget(self, line: str, cell: str | None = None) -> Any:
        """Set a budget for the cells that follow, or with %%budget for this cell.

        `%budget off` ends it, and `%budget` alone shows it.
        """
        if cell is not None:
            with self._parsed(line):
                value = compiled(cell)()
                repr(value)  # Showing a lazy value evaluates it, which belongs inside the budget.
            return value
        if line.strip().lower() == "off":
            self.end()
        elif line.strip():
            guard = self._parsed(line).__enter__()  # If this fails, the earlier budget stays.
            self.end()
            self._guard = guard
        print(_described(self._guard))
        return None

    def _parsed(self, line: str) -> Guard:
        options = parse_argstring(self.budget, line)
        size = " ".join([*options.size, *(options.budget or ())])
        try:
            flags = {flag: getattr(options, flag) for flag in _FLAGS}
            return budget(size.strip("'\"") if size else None, **flags)
        except BadValueError as error:
            raise UsageError(str(error)) from None

    def end(self) -> None:
        if guard := self._guard:
            self._guard = None
            guard._disarm(checks=False)


def _described(guard: Guard | None) -> str:
    if not guard:
        return "No budget is set. Set one with %budget SIZE."
    limit = guard._limit
    plans = [flag for flag in ("chunk", "offload") if limit[flag]] or ["fit"] * limit.fit
    flags = ["strict"] * (limit.strict and not plans) + ["soft"] * limit.soft + plans
    options = "".join(f" --{flag}" for flag in flags)
    return f"The budget is {format_bytes(limit.bytes)}{options}, until %budget off."
