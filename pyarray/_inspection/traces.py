"""The compiled functions in a sample."""

from collections import Counter, defaultdict
from types import CodeType
from typing import Any

from pyarray._base.paths import StepKind, folded, general, root, spelled
from pyarray._base.sources import cite
from pyarray._holders.code import compiled_body, compiles
from pyarray._holders.namer import Namer
from pyarray._probe import probe
from pyarray._records.sample import Compiled

from .sites import site_of_calls
from .stacks import Calls, Stacks

Traced = list[tuple[Any, int, int, Calls, bool]]

# A function or two is traced for most programs' first shapes, and is not worth a search.
_FEW_TRACES = 2


def worth_naming() -> dict[CodeType, Traced]:
    """Return by body the compiled functions that were traced often or may keep a constant."""
    by_body = defaultdict(list)
    for entry in probe.traced():
        if body := compiled_body(entry[0]):
            by_body[body].append(entry)
    wanted = [
        body
        for body, entries in by_body.items()
        if sum(traces for _, traces, *_ in entries) > _FEW_TRACES
        or (probe.lost_captures() and any(captures for *_, captures in entries))
    ]
    if not wanted or not compiles():
        return {}
    return {body: by_body[body] for body in sorted(wanted, key=_definition)}


def _definition(body: CodeType) -> str:
    return cite(body.co_filename, body.co_firstlineno)


def described(found: dict[CodeType, Traced], namer: Namer, stacks: Stacks | None) -> list[Compiled]:
    compiled = []
    for body, entries in found.items():
        functions, traces, operations, calls, captures = zip(*entries, strict=True)
        holders = Counter({root(body.co_name, kind=StepKind.FUNCTION): 0})
        for function in functions:
            if id(function) in namer.walk.parents:
                holders[general(folded(namer.paths.to(function)))] += 1
        holder = max(sorted(holders, key=spelled), key=holders.__getitem__)
        call = calls[traces.index(max(traces))]
        site = site_of_calls(call)
        each = Compiled(holder, _definition(body), sum(traces), sum(operations), site.text)
        each.in_library = site.in_library
        each.stack, each.captures = stacks.number(call) if stacks else None, any(captures)
        compiled.append(each)
    return compiled
