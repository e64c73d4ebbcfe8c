"""The reasons why a holder that grew may be no leak.

A leak keeps gaining arrays until late in the run, and does not use them again.
"""

from . import trend
from .holder_series import HolderSeries
from .series import Series
from .thresholds import LEAST_IN_A_LIBRARY

IN_USE, LEVELLED_OFF = "is in use", "levelled off"
BUILDS_MODELS = "has the first weights of a model"

# Each draw adds about three operations. A few small models, or a few loads of one, are no leak.
_LEAST_DRAWN_NODES, _LEAST_MODELS = 300, 8
# A model that is being built gains at least one array for this many operations on the random state.
_NODES_FOR_EACH_WEIGHT = 16


def benign_reason(series: Series, holder: HolderSeries) -> str | None:
    def goes_on(figure: str) -> bool:
        return series.goes_on(holder[figure], holder.times)

    thresholds, arrays = series.thresholds, holder["arrays"]
    if not thresholds.step_is_named and _builds_models(series, holder):
        return BUILDS_MODELS
    if series.promoted(holder) or series.deepens(holder):
        return None
    if not series.can_date(holder):
        is_growing = goes_on("kept_bytes") or goes_on("arrays") or series.more_nodes(holder)
        return None if is_growing else LEVELLED_OFF
    if not series.multiplies(arrays):
        if series.more_nodes(holder) or series.multiplies(holder["opaque"]):
            return None
        return IN_USE if goes_on("kept_bytes") else LEVELLED_OFF
    if _are_used(holder):
        return IN_USE
    if not holder.lives():
        return "was given back"
    if not goes_on("arrays") or not _are_recent(holder):
        return LEVELLED_OFF
    if (evicting := _first_eviction(holder)) is not None:
        since = [arrays[evicting]] * evicting + arrays[evicting:]
        if not series.growth(since, 2, holder.times, rises=2):
            return LEVELLED_OFF
    is_doubtful = holder.in_library and _entries(holder) < LEAST_IN_A_LIBRARY
    if is_doubtful or holder.rounds < thresholds.least_rounds:
        return "was filled too few times to judge. Run it for longer"
    return None


def _builds_models(series: Series, holder: HolderSeries) -> bool:
    """Whether this is the random state, and its graph grew only by building a few models.

    A layer draws its first weights, which are mostly replaced before anything evaluates them.
    """
    if not all(row.in_constructor for row in holder.last):
        return False
    nodes, half = holder["pending_nodes"], len(series.samples) // 2
    is_endless = trend.repeated(nodes, _LEAST_DRAWN_NODES, _LEAST_MODELS)
    new_arrays = trend.rise(series.total("arrays")[half:])
    are_layers_kept = new_arrays * _NODES_FOR_EACH_WEIGHT >= trend.rise(nodes[half:])
    return holder.in_library or are_layers_kept or not is_endless


def _are_used(holder: HolderSeries) -> bool:
    """Whether most of the holder's older half was used after its newest quarter began to arrive."""
    lives = holder.lives()
    older = lives[: len(lives) // 2]
    used = [life for life in older if life.used >= lives[len(lives) * 3 // 4].born]
    return bool(older) and 2 * len(used) >= len(older)


def _are_recent(holder: HolderSeries) -> bool:
    """Whether the holder gained arrays until late: any pause since is short beside its growth."""
    oldest, newest = holder.lives()[0].born, holder.lives()[-1].born
    # A few entries at long intervals are not late for being one or two intervals ago.
    pause = max(1 / 2, 2 / max(1, holder.rounds - 1))
    return holder.times[-1] - newest <= (newest - oldest) * pause


def _entries(holder: HolderSeries) -> int:
    """Return how many entries the holder has.

    One can take many rounds to make, as for each layer.
    """
    members = max(min(row.fanout[holder.fork :], default=1) for row in holder.last)
    return min(members, holder.rounds) if members > 1 else holder.rounds


def _first_eviction(holder: HolderSeries) -> int | None:
    """Return the sample in which the holder first lost its oldest array, as a bounded cache does.

    Losses from before it was half full do not count.
    """
    oldest, arrays = None, holder["arrays"]
    for index, count in enumerate(arrays):
        lives = holder.lives(index)
        if oldest is not None and (not lives or lives[0].born > oldest):
            return index
        oldest = lives[0].born if lives and 2 * count >= arrays[-1] else None
    return None
