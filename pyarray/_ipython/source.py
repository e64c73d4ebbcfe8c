"""The code that a magic is given: a cell, an expression, or several."""

import ast
import functools
import re
from collections.abc import Callable
from typing import Any

from IPython.core.error import UsageError

from pyarray._base import notebook

# Up to a space or a comma that is outside quotes and brackets.
_EXPRESSION = re.compile(r"""(?:\[[^\]]*\]|\([^)]*\)|[^\s,])+""")


def expressions(line: str) -> list[str]:
    return list(dict.fromkeys(_EXPRESSION.findall(line)))


def value_of(expression: str, usage: str) -> Any:
    """Evaluate a magic's argument.

    A mistyped name or path gets a one-line error, with no traceback to hold on to arrays.
    """
    if not expression.strip():
        raise UsageError(f"Write {usage}.")
    try:
        return compiled(expression.strip(), is_line=True)()
    except (SyntaxError, NameError, AttributeError, LookupError) as error:
        raise UsageError(f"{type(error).__name__}: {error}. Write {usage}.") from None


def compiled(code: str, *, valued: bool = True, is_line: bool = False) -> Callable[[], Any]:
    """Return a function that runs the code, and returns the value that IPython would show."""
    shell = notebook.shell()
    source = shell.transform_cell(code)
    source = source if is_line else f"\n{source}"  # A cell magic's own line comes first.
    name = shell.compile.cache(source, shell.displayhook.prompt_count, raw_code=source)
    tree = shell.transform_ast(shell.compile.ast_parse(source, name))
    last: ast.expr = ast.Constant(None)
    if valued and tree.body and isinstance(tree.body[-1], ast.Expr) and code.rstrip()[-1] != ";":
        last = tree.body.pop().value
    body = shell.compile(tree, name, "exec")
    value = shell.compile(ast.fix_missing_locations(ast.Expression(last)), name, "eval")
    return functools.partial(_execute, body, value)


def _execute(*codes: Any) -> Any:
    shell = notebook.shell()
    return [eval(code, shell.user_global_ns, shell.user_ns) for code in codes][-1]
