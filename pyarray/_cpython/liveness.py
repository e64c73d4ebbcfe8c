"""Whether running code can still read one of its local variables, from its bytecode."""

import dis
import functools
import re
from types import CodeType

_ENDINGS = "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"
_ALWAYS_JUMP = "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"
_READ_EVERY_VARIABLE = "locals", "vars", "eval", "exec"
# From Python 3.13 on, one instruction can do two of these, as `STORE_FAST_LOAD_FAST` does.
_ACCESS = re.compile(r"(LOAD|STORE|DELETE)_FAST")


@functools.lru_cache(maxsize=1024)
def is_read_again(code: CodeType, offset: int, name: str) -> bool:
    """Whether any way on from the instruction at `offset` reads the variable before rebinding it.

    The ways include every branch, and the handlers of any error.
    """
    bytecode: dis.Bytecode = dis.Bytecode(code)
    instructions = list(bytecode)
    places = {each.offset: i for i, each in enumerate(instructions)}
    handlers = bytecode.exception_entries  # type: ignore[attr-defined]

    def after(place: int) -> list[int]:
        at = instructions[place]
        found = [places[each.target] for each in handlers if each.start <= at.offset < each.end]
        found += [places[at.argval]] if at.opcode in dis.hasjrel else []
        return found if at.opname in _ENDINGS + _ALWAYS_JUMP else [*found, place + 1]

    # A frame that waits for a call can point into the cache that follows its instruction.
    unread, seen = after(max(i for start, i in places.items() if start <= offset)), set[int]()
    while unread:
        if (place := unread.pop()) in seen or place == len(instructions):
            continue
        seen.add(place)
        if (access := _first_access(instructions[place], name)) == "LOAD":
            return True
        unread += [] if access else after(place)
    return False


def _first_access(instruction: dis.Instruction, name: str) -> str | None:
    """Return `LOAD`, `STORE` or `DELETE` if the instruction does that to the variable."""
    argument = instruction.argval
    if instruction.opname == "LOAD_GLOBAL" and argument in _READ_EVERY_VARIABLE:
        return "LOAD"
    names = argument if isinstance(argument, tuple) else (argument,)
    accesses = zip(_ACCESS.findall(instruction.opname), names, strict=False)
    return next((access for access, variable in accesses if variable == name), None)
