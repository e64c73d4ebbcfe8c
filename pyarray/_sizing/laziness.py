"""Running mlx-lm's code so that it builds graphs, and no weight becomes real."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

import mlx.core as mx

from pyarray._base.errors import BadValueError
from pyarray._model import loader
from pyarray._peaks import evaluation as evaluations
from pyarray._probe import probe

# A model may work out a small table, such as its frequencies.
_MOST_EVALUATED_BYTES = 16 << 20
# A graph takes about a kilobyte for each. The largest models' experts come to over half a million.
_MOST_ARRAYS = 1_000_000


@contextmanager
def lazily(weights: Sequence[mx.array] = ()) -> Iterator[None]:
    """Refuse an evaluation that is large or reads the weights, and a graph that has no end."""
    model, last_tick = loader.load(), probe.counters().ticks + _MOST_ARRAYS
    refusals: list[BadValueError] = []

    def refuse(problem: str) -> NoReturn:
        refusals.append(BadValueError(problem))
        raise refusals[0]

    def before(evaluation: evaluations.Evaluation) -> None:
        graph = evaluation.graph if evaluation.read(model) else None
        reads_weights = graph and any(model.contains(graph, list(weights)))
        if reads_weights or (graph and model.rise(graph) > _MOST_EVALUATED_BYTES):
            refuse(
                "This model evaluates arrays while it builds its graph, so it cannot be sized "
                "without its weights. Measure it with `pyarray run`."
            )

    def on_moment(evaluated: bool) -> int:
        if probe.counters().ticks >= last_tick:
            refuse(
                f"This makes over {_MOST_ARRAYS:,} arrays, which is past pyarray's limit. Give "
                "fewer tokens."
            )
        return last_tick

    probe.make_ready()
    probe.watch(before, callback=on_moment)
    evaluations.watch(before, before)
    try:
        yield
    finally:
        probe.unwatch(before)
        evaluations.unwatch(before)
        if refusals:  # NumPy, for one, swallows the error and fails in some other way.
            raise refusals[0] from None
