"""IPython's magics. Importing this needs IPython."""

# mypy: allow-untyped-calls, allow-untyped-decorators

import re
from typing import Any

import mlx.core as mx
from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand
from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring
from IPython.display import display

from pyarray._base.paths import root
from pyarray._base.text import format_bytes, printable
from pyarray._base.wrapping import wrapped
from pyarray._diagnosis.report import LeakReport
from pyarray._holders.pathfinder import type_name
from pyarray._inspection import sites
from pyarray._inspection.holder_search import UNKNOWN
from pyarray._inspection.snapshot import snapshot, take
from pyarray._inspection.why import ways_to
from pyarray._lifetime.result import SweepResult
from pyarray._lifetime.sweep import sweep
from pyarray._model import loader
from pyarray._peaks.estimate import estimate
from pyarray._probe import probe
from pyarray._recording.find_leaks import find_leaks
from pyarray._recording.recorder import record
from pyarray._records.peak import Estimate, Peak
from pyarray._reporters.variables import Listing, Variable, variables

from .release import release
from .scoped_cell import run_in_scope
from .source import compiled, expressions, value_of

# The shell itself, and this magic's own reference to a value that has no holder.
_INTERNAL = *root("get_ipython()"), *UNKNOWN
_PLANNED = re.compile(r"(?:^|\s)--(fit|chunk)(?=\s|$)")
_RESIDENT = re.compile(r"(?:^|\s)--resident[ =]+(\S+)")
_untracked = argument("--include-untracked", action="store_true", help="free every plain array too")


def _counters() -> dict[str, int]:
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
        """%arrays [HOLDER ...]: live arrays by variable, or each array under these holders."""
        taken = snapshot()
        listed = variables(taken)
        opened = [_opened(path, listed) for path in expressions(line)]
        return Listing(taken.totals, opened or listed, bool(opened))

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
        """%why HOLDER: what keeps an array or a holder alive, and what shares its buffers."""
        value = _holder(line, "%why NAME, with an array, a holder or a path such as model.weight")
        ways = ways_to(value, shared=True)
        paths = dict.fromkeys(way.text for way in ways if way.path[0] not in _INTERNAL)
        print(wrapped(*map(printable, paths)) or "No variable or object holds it.")

    @magic_arguments()
    @argument("names", nargs="*", metavar="NAME", help="the variables to keep")
    @_untracked
    @cell_magic
    def scope(self, line: str, cell: str) -> Any:
        """Run the cell, then free the arrays that it made.

        The names, the cell's value and the variables that existed before it survive.
        """
        options = parse_argstring(self.scope, line.replace(",", " "))
        return run_in_scope(cell, options.names, options.include_untracked)

    @magic_arguments()
    @cell_magic
    def peak(self, line: str, cell: str) -> Peak | None:
        """Run the cell, and explain the most memory that was active."""
        parse_argstring(self.peak, line)
        run = compiled(cell)
        with record() as recorder:
            # Showing a lazy value evaluates it.
            if (value := run()) is not None:
                display(value)
            del value
        if not recorder.report.peak:
            print("The cell evaluated nothing. Call mx.eval() in it, or use %estimate.")
        return recorder.report.peak

    @no_var_expand
    @line_magic
    def estimate(self, line: str) -> Estimate:
        """%estimate [--fit | --chunk] [--resident HOLDER] EXPRESSION: what evaluating it takes."""
        usage = "%estimate EXPRESSION, such as %estimate model(x)"
        resident = [value_of(path, usage) for path in _RESIDENT.findall(line)]
        loader.load()
        try:  # While recording, each operation gets the line and the module that made it.
            sites.start_recording(self, None)
            holder = _holder(_PLANNED.sub("", _RESIDENT.sub("", line)), usage)
            options = dict.fromkeys(_PLANNED.findall(line), True)
            return estimate(holder, resident=resident, **options)
        finally:
            probe.unwatch(self)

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
        run = compiled(cell, valued=False)
        return find_leaks(run, options.steps, options.warmup, ignore=options.ignore)

    @line_magic
    def memwatch(self, line: str) -> None:
        """%memwatch on|off: after each cell that moved them, print the change in MLX's counters."""
        word = line.strip().lower()
        if word not in ("on", "off"):
            raise UsageError("Write %memwatch on, or %memwatch off.")
        self.end()
        if word == "on":
            self._seen = _counters()
            self.shell.events.register("post_run_cell", self._after_cell)

    def end(self) -> None:
        if self._seen is not None:
            self.shell.events.unregister("post_run_cell", self._after_cell)
        self._seen = None

    def _after_cell(self, result: object) -> None:
        before, self._seen = self._seen, _counters()
        if before and before != self._seen:
            changes = []
            for name, now in self._seen.items():
                change = (
                    f" ({format_bytes(now - before[name], True)})" if now != before[name] else ""
                )
                changes.append(f"{name} {format_bytes(now)}{change}")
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


def _holder(expression: str, usage: str) -> object:
    value = value_of(expression, usage)
    if not probe.arrays_under([value]):
        raise UsageError(f"That is a {type_name(value)}, which is no MLX array and holds none.")
    return value


def _opened(path: str, listed: list[Variable]) -> Variable:
    """Return a row with every array under the path, even those that something else holds too."""
    try:
        holder = _holder(path, "%arrays NAME, with a holder or a path such as model.layers[0]")
    except UsageError:
        # A row of the whole list can have a name that is no variable here, such as a module's.
        if row := next((variable for variable in listed if variable.name == path), None):
            return row
        raise
    taken = take(in_flight=False, first=[(root(path), holder)])
    return next((v for v in variables(taken) if v.name == path), Variable(path))
