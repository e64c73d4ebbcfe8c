"""Why a holder that grew is no leak. A leak's arrays are survivors: born until late, and unused."""

from . import trend
from .holder_series import Suspect
from .series import Evidence
from .thresholds import LEAST_IN_A_LIBRARY

IN_USE, LEVELLED_OFF = "is in use", "levelled off"
BUILDS_MODELS = "has the first weights of a model"

# Each draw adds about three operations. A few small models, or a few loads of one, are no leak.
_LEAST_DRAWN_NODES, _LEAST_MODELS = 300, 8
# A model that is being built gains at least one array for this many operations on the random state.
_NODES_FOR_EACH_WEIGHT = 16


def excuse(evidence: Evidence, suspect: Suspect) -> str | None:
    def goes_on(figure: str) -> bool:
        return evidence.goes_on(suspect[figure], suspect.times)

    standard, arrays = evidence.standard, suspect["arrays"]
    if not standard.step_is_named and _builds_models(evidence, suspect):
        return BUILDS_MODELS
    if evidence.promoted(suspect) or evidence.deepens(suspect):
        return None
    if not evidence.can_date(suspect):
        is_growing = goes_on("kept_bytes") or goes_on("arrays") or evidence.more_nodes(suspect)
        return None if is_growing else LEVELLED_OFF
    if not evidence.multiplies(arrays):
        if evidence.more_nodes(suspect) or evidence.multiplies(suspect["opaque"]):
            return None
        return IN_USE if goes_on("kept_bytes") else LEVELLED_OFF
    if _are_used(suspect):
        return IN_USE
    if not suspect.lives():
        return "was given back"
    if not goes_on("arrays") or not _are_recent(suspect):
        return LEVELLED_OFF
    if (evicting := _first_eviction(suspect)) is not None:
        since = [arrays[evicting]] * evicting + arrays[evicting:]
        if not evidence.growth(since, 2, suspect.times, rises=2):
            return LEVELLED_OFF
    is_doubtful = suspect.in_library and _entries(suspect) < LEAST_IN_A_LIBRARY
    if is_doubtful or suspect.rounds < standard.least_rounds:
        return "was filled too few times to judge. Run it for longer"
    return None


def _builds_models(evidence: Evidence, suspect: Suspect) -> bool:
    """Whether this is the random state, and its graph grew only by building a few models.

    A layer draws its first weights, which are mostly replaced before anything evaluates them.
    """
    if not all(row.in_constructor for row in suspect.last):
        return False
    nodes, half = suspect["pending_nodes"], len(evidence.ledgers) // 2
    is_endless = trend.repeated(nodes, _LEAST_DRAWN_NODES, _LEAST_MODELS)
    new_arrays = trend.rise(evidence.total("arrays")[half:])
    are_layers_kept = new_arrays * _NODES_FOR_EACH_WEIGHT >= trend.rise(nodes[half:])
    return suspect.in_library or are_layers_kept or not is_endless


def _are_used(suspect: Suspect) -> bool:
    """Whether most of the older half were used after the newest quarter began to arrive."""
    lives = suspect.lives()
    older = lives[: len(lives) // 2]
    used = [life for life in older if life.used >= lives[len(lives) * 3 // 4].born]
    return bool(older) and 2 * len(used) >= len(older)


def _are_recent(suspect: Suspect) -> bool:
    """Whether they were born until late: the wait since is at most half of the time they took."""
    oldest, newest = suspect.lives()[0].born, suspect.lives()[-1].born
    # A few entries at long intervals are not late for being one or two intervals ago.
    pause = max(1 / 2, 2 / max(1, suspect.rounds - 1))
    return suspect.times[-1] - newest <= (newest - oldest) * pause


def _entries(suspect: Suspect) -> int:
    """One entry can take many rounds to make, such as one for each layer."""
    members = max(min(row.fanout[suspect.fork :], default=1) for row in suspect.last)
    return min(members, suspect.rounds) if members > 1 else suspect.rounds


def _first_eviction(suspect: Suspect) -> int | None:
    """Where, at least half full, it first lost its oldest array, as a bounded cache does."""
    oldest, arrays = None, suspect["arrays"]
    for index, count in enumerate(arrays):
        lives = suspect.lives(index)
        if oldest is not None and (not lives or lives[0].born > oldest):
            return index
        oldest = lives[0].born if lives and 2 * count >= arrays[-1] else None
    return None
