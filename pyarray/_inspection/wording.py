"""Totals and holders as lines of text."""

from collections.abc import Sequence

from pyarray._base.text import format_bytes, printable

from .sample import Group, Held, Holder, Memory

_ROWS = 10


def size(value: float, signed: bool = False) -> str:
    return f"+{format_bytes(value)}" if signed and value > 0 else format_bytes(value)


def counted(number: int, noun: str, signed: bool = False) -> str:
    amount = f"{number:+,}" if signed else f"{number:,}"
    return f"{amount} {noun}" if abs(number) == 1 else f"{amount} {noun}s"


def totals(memory: Memory, signed: bool = False) -> str:
    shown = {key.removesuffix("_bytes"): size(n, signed) for key, n in dict(memory).items()}
    parts = [f"{shown['reachable']} reachable"]
    if memory.garbage_bytes:
        parts.append(f"{shown['garbage']} garbage")
    if memory.in_flight_bytes:
        parts.append(f"{shown['in_flight']} perhaps in flight")
    if memory.unowned_bytes or not memory.in_flight_bytes:
        parts.append(f"{shown['unowned']} owned by no array")
    arrays = counted(memory.arrays, "array", signed)
    return (
        f"Active {shown['active']} in {arrays}: {', '.join(parts)}.\n"
        f"Cache {shown['cache']}. Process {shown['process']}."
    )


def holders(rows: Sequence[Holder], signed: bool = False) -> list[str]:
    lines = []
    for row in rows[:_ROWS]:
        name = (
            f"{row.holder}, made at {row.site}"
            if isinstance(row, Held) and row.site
            else row.holder
        )
        amounts = f"{size(row.bytes, signed):>11}  {counted(row.arrays, 'array', signed):>14}"
        lines.append(f"  {amounts}  {printable(name)}")
    if rest := rows[_ROWS:]:
        total = size(sum(row.bytes for row in rest), signed)
        lines.append(f"  {total:>11}  in {counted(len(rest), 'other holder')}")
    return lines


def notes(groups: Sequence[Group]) -> list[str]:
    if problem := next((group.unread for group in groups if group.unread), None):
        return [f"Sizes of pending graphs are left out. {printable(problem)}"]
    if any(group.pending_nodes is None for group in groups):
        return [
            "Sizes of pending graphs are left out where another thread may be evaluating, and "
            "after one is seen to be huge."
        ]
    return []
