"""Finding a program's highest evaluation as it runs, and explaining it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import mlx.core as mx

from pyarray._arrays.graph import read
from pyarray._cpython.locking import lock
from pyarray._holders.roots import Roots
from pyarray._inspection.search import Hurry
from pyarray._inspection.sites import running_site
from pyarray._inspection.stacks import Stacks
from pyarray._inspection.survey import Survey, Surveyor
from pyarray._native import probe
from pyarray._native.model import loader
from pyarray._native.model.interface import Model

from . import advice, moment
from .gauge import Followed, Gauge
from .holdings import Holdings
from .lowest import HighestGraphs, Lowest, work_ratio
from .records import Fitted, HeldAtPeak, Peak, PeakShares, Temporary, caveats

# Explaining takes a survey. So a line is explained again only once its peak is this much higher.
_GROWTH, _LEAST_GROWTH = 1.1, 64 << 10
_MOST_ROWS = 200
# Other pending graphs are read only if they could hold this share of the peak.
_NOTABLE = 0.02


class _Explanation(NamedTuple):
    bytes: int
    holdings: Holdings
    inputs: list[HeldAtPeak]
    temporaries: list[Temporary]
    advice: advice.Advice | None
    notes: list[str]
    shares: PeakShares

    def covers(self, peak: int) -> bool:
        return peak <= max(self.bytes * _GROWTH, self.bytes + _LEAST_GROWTH)


@dataclass
class _Fits:
    evaluations: int = 0
    plain_bytes: int = 0
    arithmetic: float = 0
    extra_arithmetic: float = 0

    def add(self, plans: list[Followed]) -> None:
        _, whole, level = plans[0]
        self.evaluations += 1
        self.plain_bytes = max(self.plain_bytes, level + whole["plain_rise"])
        self.arithmetic += whole["arithmetic"]
        self.extra_arithmetic += sum(each.plan["extra_arithmetic"] for each in plans)

    def record(self) -> Fitted | None:
        work = work_ratio(self.arithmetic, self.extra_arithmetic)
        return Fitted(self.evaluations, self.plain_bytes, work) if self.evaluations else None


class PeakWatch:
    """Give `before` to the probe. Each graph is copied, and modelled only if it set a record."""

    def __init__(self, stacks: Stacks, first_roots: Callable[[], Roots] = list) -> None:
        self._stacks, self.explanations = stacks, 0
        self._model, self._first_roots = loader.load_if_possible(), first_roots
        # Not the recorder's own: peaks depend on timing, and its verdicts must not.
        self._hurry = Hurry(set(), for_any_array=True)
        self._surveyor = Surveyor(self._hurry)
        self._by_site: dict[str | None, _Explanation] = {}
        self._bytes, self._measured = 0, True
        self._site: str | None = None
        self._start = self._previous = probe.counters()
        self._fits, self._graphs = _Fits(), HighestGraphs(self._model) if self._model else None

    def before(self, arrays: list[mx.array], may_be_ignored: bool) -> Callable[[bool], None]:
        return partial(self._after, Gauge(self._model, arrays), set(map(id, arrays)))

    def _after(self, gauge: Gauge, evaluated: set[int], succeeded: bool) -> None:
        peak = gauge.peak_above(self._bytes) if succeeded else None
        # Under the lock, pyarray is halfway through something.
        is_free = not lock._is_owned()  # type: ignore[attr-defined]
        if self._graphs and is_free:
            with lock:
                self._graphs.add(gauge.graph, gauge.active, mx.get_active_memory())
                if succeeded and gauge.plans:
                    self._fits.add(gauge.plans)
        if peak and is_free:
            measured, site = gauge.is_measured, running_site()
            with lock:
                known = {s: known for s, known in self._by_site.items() if known.covers(peak)}
                if site not in known:
                    self._surveyor.unwanted = evaluated
                    known[site] = self._explain(gauge, peak)
                    self.explanations += 1
                self._by_site, self._site, self._bytes, self._measured = known, site, peak, measured
        if evaluated and succeeded and (gauge.graph or not self._model):
            self._previous = probe.counters()

    def _explain(self, gauge: Gauge, peak: int) -> _Explanation:
        now, released = probe.counters(), gauge.active - mx.get_active_memory()
        survey = self._surveyor.survey(self._first_roots(), grouped=False)
        if not self._model:
            idle = ["idle"] * len(survey.arrays)
            holdings = Holdings(survey, idle, self._previous.ticks, self._stacks)
            note = f"The temporaries are left out. {loader.problem()}"
            return _Explanation(
                peak, holdings, [], [], None, [note], self._shares(holdings, [], [])
            )
        roles = self._model.roles(gauge.graph, survey.arrays)
        holdings = Holdings(survey, roles, now.ticks + 1, self._stacks)
        waiting = self._held_by_other_graphs(self._model, survey, peak)
        others = _inputs("<other pending graphs>", waiting)
        if not (graph := gauge.graph_as_run()):
            shares = self._shares(holdings, waiting, [])
            return _Explanation(peak, holdings, others, [], None, [], shares)
        top = moment.highest(self._model, graph, gauge.room)
        inputs = _inputs("<pending graph>", top.inputs) + others
        gradients = now.gradients - self._previous.gradients
        trains = now.gradients > self._start.gradients
        chosen = advice.on_evaluation(top, peak, released, gradients, trains)
        notes = caveats(top.unknown, top.on_metal)
        shares = self._shares(holdings, top.inputs + waiting, top.made)
        temporaries = moment.temporaries(top.made)
        return _Explanation(peak, holdings, inputs, temporaries, chosen, notes, shares)

    def _shares(
        self, holdings: Holdings, inputs: list[moment.Buffer], made: list[moment.Buffer]
    ) -> PeakShares:
        in_graphs, temporaries = (
            self._stacks.shares((buffer.stack, buffer.bytes) for buffer in buffers)
            for buffers in (inputs, made)
        )
        return PeakShares(holdings.shares + in_graphs, temporaries)

    def _held_by_other_graphs(self, model: Model, survey: Survey, peak: int) -> list[moment.Buffer]:
        graph = None
        if survey.sample.totals.unowned_bytes > _NOTABLE * peak:
            with suppress(BlockingIOError):
                graph = read(model, survey.arrays, [])
        return moment.inputs_of(model, graph) if graph else []

    def shares(self) -> PeakShares | None:
        with lock:
            return self._by_site[self._site].shares if self._bytes else None

    def peak(self, lowest: Lowest | None = None) -> Peak | None:
        """The highest so far, or None before anything was allocated."""
        with lock:
            if not self._bytes:
                return None
            found = self._by_site[self._site]
            held = sorted(found.holdings.rows() + found.inputs, key=lambda row: -row.bytes)
            held, temporaries = held[:_MOST_ROWS], found.temporaries[:_MOST_ROWS]
            total = sum(row.bytes for row in held) + sum(row.bytes for row in temporaries)
            notes = found.notes.copy()
            if not self._measured:
                notes.append("This size is not measured: MLX's peak counter was already higher.")
            return Peak(
                self._bytes,
                self._site,
                held,
                temporaries,
                round(min(1.0, total / self._bytes), 3),
                advice.choose(self._bytes, held, found.advice, lowest),
                self._measured,
                notes,
                fit_bytes=lowest.bytes if lowest else None,
                fitted=self._fits.record(),
            )

    def final_peak(self) -> Peak | None:
        """The same with what `--fit` could do. Finding that out takes a while."""
        with lock:
            worthwhile = (1 - advice.WORTHWHILE) * self._bytes
            return self.peak(self._graphs.lowest(below=worthwhile) if self._graphs else None)


def _inputs(holder: str, buffers: list[moment.Buffer]) -> list[HeldAtPeak]:
    return [
        HeldAtPeak(f"{holder}, inputs made at {site}" if site else holder, len(n), sum(n), False)
        for site, n in moment.by_site(buffers).items()
    ]
