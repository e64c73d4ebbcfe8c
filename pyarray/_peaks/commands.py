"""The advice to run under a budget, as something to type: in a terminal, or in IPython."""

from pyarray._base.notebook import shell
from pyarray._base.text import format_bytes
from pyarray._records.advice import LEAST_SAVING, WORTHWHILE, Advice, AdviceKind
from pyarray._records.peak import NEGLIGIBLE

from .forecast import Offload
from .lowest import Lowest

# `--fit` changes no bit, so it comes first unless `--chunk` needs this many times less.
_FAR_LOWER = 2


def commands(
    peak: int, fit: Lowest | None, chunk: Lowest | None, offload: Offload | None
) -> list[Advice]:
    """Return a command for each budget that is worth it, best first."""
    ways = [("fit", fit.bytes, f"results, {_cost(fit)}")] if fit else []
    if chunk:
        place = 1 if fit and fit.bytes < _FAR_LOWER * chunk.bytes else 0
        ways.insert(place, ("chunk", chunk.bytes, f"results but for rounding, {_cost(chunk)}"))
    if offload:
        ways.append(("offload", offload.bytes, f"results, and reads {_reads(offload)}"))
    found = []
    for option, budget, same in ways:
        if budget >= (1 - WORTHWHILE) * peak:  # The run went over a soft budget.
            gain = "has a budget that the whole run meets"
        elif peak - budget >= LEAST_SAVING:
            gain = f"gives the same {same} (saves {format_bytes(peak - budget)})"
        else:
            continue
        found.append(Advice(AdviceKind.COMMAND, f"{_to_type(option, budget)} {gain}"))
    return found


def _to_type(option: str, budget: int) -> str:
    size = f'"{format_bytes(budget)}"'
    if not (notebook := shell()):
        return f"pyarray run --{option} --budget {size}"
    if notebook.find_line_magic("budget"):
        return f"%budget {size} --{option}"
    return f"with pa.budget({size}, {option}=True)"


def _cost(lowest: Lowest) -> str:
    if (work := round(lowest.work, 1)) > 1:
        return f"for {work}x the arithmetic"
    return f"with {'the same' if work == 1 else 'less'} arithmetic"


def _reads(offload: Offload) -> str:
    usual, most = format_bytes(offload.usual_read), format_bytes(offload.most_read)
    if not offload.most_read:
        return "each weight only to convert it"
    if offload.usual_read < NEGLIGIBLE * offload.most_read:
        return f"up to {most} for an evaluation, and next to nothing for most"
    if 2 * offload.usual_read < offload.most_read:
        return f"about {usual} for most evaluations, and up to {most}"
    return f"about {usual} for each evaluation"


def once_offloaded(peak: int, offload: Offload | None) -> list[Advice]:
    """Return the advice on a run that offloaded. Whatever else it saved, weights would take."""
    step = (
        "weights are kept in what the budget leaves: a lower one reads more, and a higher one less"
    )
    return commands(peak, None, None, offload) or [Advice(AdviceKind.OTHER, step)]
