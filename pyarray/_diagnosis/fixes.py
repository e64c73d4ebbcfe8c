"""The call that evaluates what is pending under a holder. `mx.eval` ignores what is no tree."""

from collections.abc import Iterable

from pyarray._inspection.sample import Group

_MOST_ARGUMENTS = 4
_ITEMS = ("x", "y", "z")


def evaluation(groups: Iterable[Group]) -> str:
    """Such as `mx.eval(model, [x.keys for x in caches])`."""
    paths = [_from_variable(group) for group in groups if group.pending]
    arguments = list(dict.fromkeys(map(_tree, paths)))
    if None in arguments or not 0 < len(arguments) <= _MOST_ARGUMENTS:
        return f"pa.compact({', '.join(dict.fromkeys(path[0][0] for path in paths))})"
    return f"mx.eval({', '.join(map(str, arguments))})"


def _from_variable(group: Group) -> list[tuple[str, str]]:
    """Each step's text and kind, from the last variable on the way: one that some code can name."""
    steps = list(zip(group.path, group.via, strict=True))
    start = max((i for i, (text, _) in enumerate(steps) if " -> " in text), default=0)
    return [(steps[start][0].rpartition(" -> ")[2], ""), *steps[start + 1 :]]


def _tree(steps: list[tuple[str, str]]) -> str | None:
    """An expression that `mx.eval` sees through, or None if there is no simple one."""
    end = len(steps)
    while end > 1 and _is_branch(*steps[end - 1]):
        end -= 1
    expression, loops = "", list[str]()
    for text, via in steps[:end]:
        if text == "[*]" and len(loops) < len(_ITEMS):
            source = f"{expression}.values()" if via == "dict" else expression
            expression = _ITEMS[len(loops)]
            loops.append(f"for {expression} in {source}")
        elif "*" in text or "..." in text or "<" in text:
            return None
        else:
            expression += text
    return f"[{expression} {' '.join(loops)}]" if loops else expression


def _is_branch(text: str, via: str) -> bool:
    """Whether the step leaves a list, a tuple or a dict. An `nn.Module` is a dict."""
    return via in ("dict", "module") or (not via and text.startswith("["))
