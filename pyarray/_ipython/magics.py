"""IPython's magics. Importing this needs IPython."""

# mypy: allow-untyped-calls, allow-untyped-decorators

import ast
import functools
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand
from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring
from IPython.display import display

from pyarray._base import notebook
from pyarray._base.text import printable
from pyarray._diagnosis.leaks import find_leaks
from pyarray._diagnosis.report import LeakReport
from pyarray._holders import work
from pyarray._holders.paths import type_name
from pyarray._holders.walk import is_array
from pyarray._inspection.snapshot import snapshot
from pyarray._inspection.why import why
from pyarray._inspection.wording import size
from pyarray._lifetime.scope import Scope, scope
from pyarray._lifetime.sweep import SweepResult, sweep
from pyarray._native import probe
from pyarray._native.probe import arrays_under
from pyarray._reporters.variables import Listing, variables

from .release import release

_untracked = argument("--include-untracked", action="store_true", help="free every plain array too")


def _counters() -> dict[str, int]:
    work.wait()
    return {
        "active": mx.get_active_memory(),
        "peak": mx.get_peak_memory(),
        "cache": mx.get_cache_memory(),
    }


@magics_class
class PyArrayMagics(Magics):
    shell: Any
    _seen: dict[str, int] | None = None

    @no_var_expand
    @line_magic
    def arrays(self, line: str) -> Listing:
        """%arrays [NAME ...]: live arrays by variable, largest first. Names open those rows."""
        taken, names = snapshot(), line.split()
        found = variables(taken)
        if missing := set(names) - {variable.name for variable in found}:
            raise UsageError(f"No array is listed under {min(missing)!r}. %arrays shows them all.")
        return Listing(
            taken.totals, [v for v in found if v.name in names or not names], bool(names)
        )

    @magic_arguments()
    @argument("--dry-run", action="store_true", help="only say what would be freed")
    @argument("--keep", nargs="+", default=[], metavar="NAME", help="variables to spare")
    @_untracked
    @line_magic
    def sweep(self, line: str) -> SweepResult:
        """Free every tracked array that is not pinned."""
        options = parse_argstring(self.sweep, line)
        keep = self._values(options.keep)
        return sweep(
            keep=keep, include_untracked=options.include_untracked, dry_run=options.dry_run
        )

    @no_var_expand
    @line_magic
    def why(self, line: str) -> None:
        """%why NAME: what keeps an array alive. NAME may be a path, such as model.weight."""
        try:
            array = self.shell.ev(line.strip())
        except (SyntaxError, NameError) as error:
            raise UsageError(f"Write %why NAME, with the name of an array: {error}.") from None
        if not is_array(array):
            raise UsageError(
                f"That is a {type_name(array)}, not an MLX array. %arrays NAME lists what a "
                "variable holds."
            )
        print("\n".join(map(printable, why(array))) or "No variable or object holds it.")

    @magic_arguments()
    @argument("names", nargs="*", metavar="NAME", help="the variables to keep")
    @_untracked
    @cell_magic
    def scope(self, line: str, cell: str) -> Any:
        """Run the cell, then free the arrays that it made, apart from the names and its value."""
        options = parse_argstring(self.scope, line.replace(",", " "))
        run, space = self._compile(cell), self.shell.user_ns
        before = {name: id(value) for name, value in space.items()}
        with scope("cell", include_untracked=options.include_untracked) as opened:
            try:
                value = opened.keep(run())
                if missing := set(options.names) - set(space):
                    opened.keep(*space.values(), None)
                    raise UsageError(
                        f"The cell made no {min(missing)!r} to keep. Nothing was freed."
                    )
                self._adopt_own(opened, before, [value, *self._values(options.names)])
            finally:
                opened.keep([space.get(name) for name in options.names])
        display(opened.result)
        return value

    def _adopt_own(self, opened: Scope, before: dict[str, int], kept: list[object]) -> None:
        """Track the new plain arrays that only the variables assigned by the cell reach."""
        assigned: list[object] = []
        for name, value in list(self.shell.user_ns.items()):
            if not notebook.is_history(name) and name not in self.shell.user_ns_hidden:
                # An id can be reused, but an array that the cell made is new whatever its id.
                (assigned if before.get(name) != id(value) or is_array(value) else kept).append(
                    value
                )
        new = {*map(id, opened._untracked())} - {*map(id, arrays_under(kept))}
        for array in arrays_under(assigned):
            if id(array) in new:
                probe.adopt(array, False)

    @magic_arguments()
    @argument("--steps", type=int, default=16, help="how often to repeat it while watching")
    @argument("--warmup", type=int, default=4, help="how often to run it first")
    @argument(
        "--ignore", nargs="+", default=[], metavar="WHAT", help="kinds or holders that may grow"
    )
    @cell_magic
    def leaks(self, line: str, cell: str) -> LeakReport:
        """Repeat the cell, and report what keeps growing."""
        options = parse_argstring(self.leaks, line)
        run = self._compile(cell, valued=False)
        return find_leaks(run, options.steps, options.warmup, ignore=options.ignore)

    @line_magic
    def memwatch(self, line: str) -> None:
        """%memwatch on|off: after each cell that moved them, print the change in MLX's counters."""
        word = line.strip().lower()
        if word not in ("on", "off"):
            raise UsageError("Write %memwatch on, or %memwatch off.")
        if self._seen is not None:
            self.shell.events.unregister("post_run_cell", self._after_cell)
        self._seen = _counters() if word == "on" else None
        if self._seen is not None:
            self.shell.events.register("post_run_cell", self._after_cell)

    def _after_cell(self, result: object) -> None:
        before, self._seen = self._seen, _counters()
        if before and before != self._seen:
            changes = []
            for name, now in self._seen.items():
                change = f" ({size(now - before[name], True)})" if now != before[name] else ""
                changes.append(f"{name} {size(now)}{change}")
            print("MLX:", ", ".join(changes))

    @magic_arguments()
    @line_magic
    def release(self, line: str) -> SweepResult:
        """Drop the arrays that only Out, _, _N or the last traceback holds."""
        parse_argstring(self.release, line)
        return release(self.shell)

    def _values(self, names: list[str]) -> list[object]:
        if missing := set(names) - set(self.shell.user_ns):
            raise UsageError(f"There is no variable {min(missing)!r}. Nothing was freed.")
        return [self.shell.user_ns[name] for name in names]

    def _compile(self, cell: str, *, valued: bool = True) -> Callable[[], Any]:
        """A function that runs the cell, and returns the value that IPython would show."""
        shell = self.shell
        source = "\n" + shell.transform_cell(cell)  # The magic's own line comes first.
        name = shell.compile.cache(source, shell.displayhook.prompt_count, raw_code=source)
        tree = shell.transform_ast(shell.compile.ast_parse(source, name))
        last: ast.expr = ast.Constant(None)
        if (
            valued
            and tree.body
            and isinstance(tree.body[-1], ast.Expr)
            and not cell.rstrip().endswith(";")
        ):
            last = tree.body.pop().value
        body, value = (
            shell.compile(tree, name, "exec"),
            shell.compile(ast.fix_missing_locations(ast.Expression(last)), name, "eval"),
        )
        return functools.partial(_execute, body, value)


def _execute(*codes: Any) -> Any:
    shell = notebook.shell()
    return [eval(code, shell.user_global_ns, shell.user_ns) for code in codes][-1]
