"""From a recording to its report. Each rule makes claims, and the first claim on a row holds."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from pyarray._base.paths import Via, are_related
from pyarray._base.text import ONLY_SCALARS, counted
from pyarray._records import sums
from pyarray._records.advice import LEAST_SAVING, WORTHWHILE, Advice, AdviceKind
from pyarray._records.peak import HeldAtPeak, Peak, Role
from pyarray._records.recording import Recording, RecordingKind
from pyarray._records.sample import Memory, Sample, unread_notes
from pyarray._records.sums import Holder, Idle

from . import trend
from .bands import bands_of
from .benign import benign_reason
from .holder_series import HolderSeries, join
from .report import WITH_NO_ARRAY, Finding, LeakKind, LeakReport, names_any
from .rules import cache, compiled, cycles, graphs, growth, waste
from .rules.claims import Claim, Rule, Unclaimed
from .series import Series
from .thresholds import LEAST_BYTES

RULES: list[Rule] = [
    growth.overlooked_holders,
    graphs.pending_graphs,
    cache.earlier_models,
    cache.changing_sizes,
    growth.promotions,
    growth.oversized_views,
    growth.containers,
    cycles.cycles,
    compiled.retraces,
    graphs.unread_graphs,
    compiled.unexplained,
    waste.kept_for_little,
    waste.mixed_halves,
    growth.benign,
]
# This advice on a peak still helps once a finding has been fixed.
_BESIDE_A_FIX = AdviceKind.COMMAND, AdviceKind.SMALLER_WEIGHTS
# This advice costs no quality, and so may stand beside the fix for idle memory.
_BESIDE_IDLE = AdviceKind.CURE, AdviceKind.COMMAND


def _claims(series: Series) -> Iterator[Claim]:
    reasons = {holder: benign_reason(series, holder) for holder in series.growing}
    taken: set[int] = set()
    cache_bytes = 0

    def is_free(holder: HolderSeries) -> bool:
        return taken.isdisjoint(map(id, [holder, *holder.last]))

    for rule in RULES:
        free = list(filter(is_free, reasons))
        unclaimed = Unclaimed(
            series,
            holders=list(filter(is_free, series.holders)),
            leaking=[holder for holder in free if not reasons[holder]],
            benign={holder: reason for holder in free if (reason := reasons[holder])},
            has_unexplained=is_free(series.rest),
            claimed_cache_bytes=cache_bytes,
        )
        for claim in list(rule(unclaimed)):
            taken.update(id(each) for holder in claim.holders for each in [holder, *holder.last])
            cache_bytes += claim.cache_bytes
            yield claim


def judge(recording: Recording, ignore: Iterable[str] = ()) -> LeakReport:
    series, ignored = Series(recording), list(ignore)
    claims = list(_claims(series))
    found = [(_dated(c.verdict, c, recording), c) for c in claims if not isinstance(c.verdict, str)]
    found = [(finding, claim) for finding, claim in found if not finding.matches(ignored)]
    findings = sorted((finding for finding, _ in found), key=lambda finding: -finding.bytes)
    shown, end = recording.latest_work, None if recording.running else recording.end
    notes = [claim.verdict for claim in claims if isinstance(claim.verdict, str)]
    idle = [held for held in recording.idle if not names_any(ignored, held.holder)]
    peak = recording.peak and _beside_idle(_agreeing(recording.peak, findings), idle)
    budget, refusal = recording.budget, recording.refusal
    if peak and refusal and refusal._needed > peak.bytes:  # A lower peak would not have helped.
        peak = replace(peak, _advice=[Advice(AdviceKind.OTHER, refusal.advice)])
    if budget and (budget.over_bytes or not refusal):
        notes.append(budget._note(peak))
    blamed = [holder for _, claim in found for holder in claim.holders]
    return LeakReport(
        findings=findings,
        transient=[] if series.thresholds.step_is_named else _transient(series, findings),
        holders=sums.holders(shown.rows),
        totals=_totals(shown, recording),
        period=_period(recording, recording.samples[-1]),
        notes=notes + unread_notes(series.final.rows) + recording.notes,
        rank=recording.rank,
        at_exit=[h for h in sums.by_container(end.rows if end else []) if h.bytes >= ONLY_SCALARS],
        peak=peak,
        running=recording.running,
        idle=idle,
        budget=budget,
        refusal=refusal,
        _recording=recording,
        _bands=bands_of(recording, series, blamed, findings),
        _on_holders=[c.verdict for c in claims if isinstance(c.verdict, str) and c.holders],
        _shown_period=_period(recording, shown),
    )


def _period(recording: Recording, last: Sample) -> str:
    """Return in words how far the program had come by this sample."""
    if steps := last.step - recording.samples[0].step:
        return counted(steps, "step")
    if recording.kind is RecordingKind.CLOCK:
        return f"{last.seconds:.2f} s"
    return counted(last.evaluations, "evaluation")


def _dated(finding: Finding, claim: Claim, recording: Recording) -> Finding:
    """Return the finding with its period and its bytes per step.

    What `main()` let go of was measured in the last sample before that, and not at the end.
    """
    first, last = recording.samples[0], recording.samples[-1]
    seen = {row.seen for holder in claim.holders for row in holder.rows[-1]}
    last = next((e for e in recording.samples if e.ticks and seen == {e.ticks}), last)
    steps = last.step - first.step
    state = "growing" if recording.kind is RecordingKind.STEPS else "held"
    return replace(
        finding,
        bytes_per_step=finding.bytes / steps if steps else None,
        period=f"still {state} after {_period(recording, last)}",
    )


def _totals(shown: Sample, recording: Recording) -> Memory:
    """Return the totals to show. The peak and the cache are those of the last evaluation."""
    totals, last = shown.totals.with_work_in_flight(shown.in_flight), recording.samples[-1].totals
    return replace(
        totals,
        cache_bytes=max(totals.pool_bytes, last.pool_bytes) - totals.active_bytes,
        peak_bytes=max(last.peak_bytes, recording.peak.bytes if recording.peak else 0),
    )


def _agreeing(peak: Peak, findings: list[Finding]) -> Peak:
    """Return the peak with a finding's fix as its advice, if that finding is much of the peak."""
    for finding in findings:
        rows = [row for row in peak.held if _is_part_of(finding, row)]
        amount = sum(row.bytes for row in rows)
        # What no array holds, or what it gained after the parts were listed, is not explained.
        if finding.kind in WITH_NO_ARRAY or (rows and finding.kind != LeakKind.BUFFER_CACHE):
            amount += round((1 - peak.explained) * peak.bytes)
        if finding.kind == LeakKind.BUFFER_CACHE:  # Only what was being copied is there twice.
            amount = min(amount, sum(t.bytes for t in peak.temporaries if t.site == finding.site))
        if (amount := min(amount, finding.bytes)) >= max(LEAST_SAVING, WORTHWHILE * peak.bytes):
            others = [each for each in peak._advice if each.kind in _BESIDE_A_FIX]
            return replace(peak, _advice=[_as_advice(finding, rows, amount), *others])
    return peak


def _beside_idle(peak: Peak, idle: list[Idle]) -> Peak:
    """Return the peak without the advice to do less, if idle memory is the greater fault."""
    if sum(held.bytes for held in idle) < WORTHWHILE * peak.bytes:
        return peak
    return replace(peak, _advice=[each for each in peak._advice if each.kind in _BESIDE_IDLE])


def _as_advice(finding: Finding, rows: list[HeldAtPeak], saving: int) -> Advice:
    """Return the advice to fix a finding, whose memory was in these rows of the peak."""
    fix = f"fix the {finding.kind} above"
    if finding.kind == LeakKind.PENDING_GRAPH:
        return Advice(AdviceKind.CURE, f"evaluate more often: {fix}", saving=saving)
    if rows and rows[0].unused and finding.kind != LeakKind.BUFFER_CACHE:
        end = f", which was not used then or later: {fix}"
        return Advice(AdviceKind.CURE, "drop ", rows[0]._path, end, saving)
    return Advice(AdviceKind.CURE, fix, saving=saving)


def _is_part_of(finding: Finding, row: HeldAtPeak) -> bool:
    is_input, is_same_line = row._is_graph_input, bool(row.site) and row.site == finding.site
    if finding.kind == LeakKind.BUFFER_CACHE:
        # The cache is no part of a peak, but an array that its larger copy replaces is.
        return (is_input or row.role is Role.CACHE) and is_same_line
    if is_same_line or (is_input and finding.kind == LeakKind.PENDING_GRAPH):
        return True
    return bool(finding._path) and are_related(row._path, finding._path)


def _transient(series: Series, findings: list[Finding]) -> list[Holder]:
    """Return the holders that grew and then gave their memory back."""
    named = (each for each in series.holders if each.last[0].via[0] is not Via.UNKNOWN)
    by_container = sums.grouped(named, lambda each: sums.container(each.last[0]))
    # A holder also shrinks when its arrays pass to another, but then no memory comes back.
    most = 2 * trend.largest_fall(series.total("active_bytes"))
    found = [
        Holder(holder.path, max(holder["arrays"]), fall)
        for holder in map(join, by_container.values())
        if 2 * LEAST_BYTES <= (fall := trend.largest_fall(holder["buffer_bytes"])) <= most
        and all(finding._path != holder.path for finding in findings)
    ]
    return sorted(found, key=lambda holder: -holder.bytes)
