"""What a budget's errors and warnings say of weights that are in the way."""

from dataclasses import replace

from pyarray._base.text import format_bytes
from pyarray._inspection import loads
from pyarray._inspection.snapshot import take
from pyarray._peaks.evaluation import Evaluation
from pyarray._records import sums
from pyarray._records.advice import WORTHWHILE

from . import offloading

_HOLDERS = 3


def advice(needed: int, evaluation: Evaluation | None = None) -> str:
    """Return what to do about weights, if they are much of the memory that is `needed`."""
    if offloading.is_active():
        return _not_offloaded(WORTHWHILE * needed)
    if not (model := loads.watching_model()):
        return ""
    weights = model.resident_weights()
    if evaluation:  # It may be loading them.
        weights = max(weights, evaluation.needs["weights"])
    if weights < WORTHWHILE * needed:
        return ""
    return (
        f"With --offload, {format_bytes(weights)} of weights would stay in their files until they "
        "are needed."
    )


def _not_offloaded(least: float) -> str:
    rows = [
        replace(row, buffer_bytes=row.buffer_bytes - (row.kept_weights or 0))
        for row in take(in_flight=True).groups
    ]
    in_modules = [row for row in rows if row.is_weights]
    is_a_model = sum(row.kept_bytes for row in in_modules) >= least
    causes = [
        f"{name} was not loaded as safetensors, by its path"
        for name, size in loads.unfit_files.copy().items()
        if is_a_model or size >= least
    ]
    if offloading.held_at_start >= least:
        causes.append(f"{format_bytes(offloading.held_at_start)} was there before the budget")
    # Batches of data are copied in too, but those come to far more than is ever held.
    if least <= offloading.copied_bytes <= 2 * sum(row.kept_bytes for row in rows):
        causes.append("arrays were copied in, as from NumPy")
    if not (is_a_model or causes):
        return ""
    holders = sums.holders_with_graphs(in_modules if is_a_model else rows)[:_HOLDERS]
    names = ", ".join(each.holder for each in holders if _HOLDERS * each.bytes >= least)
    return (
        f"{f'What {names} holds' if names else 'What is being loaded'} cannot be offloaded"
        f"{': ' if causes else ''}{'; '.join(causes)}. Only weights that mx.load reads from a "
        ".safetensors file inside the budget can. Save any others with mx.save_safetensors, and "
        "load them there."
    )
