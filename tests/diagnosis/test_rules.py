"""The verdicts, on made-up samples."""

from dataclasses import replace

import pytest
from support.memory import MIB

import pyarray as pa
from pyarray._base.paths import ANY_ITEM, Step, StepKind, Via, general, root
from pyarray._diagnosis.judge import RULES, judge
from pyarray._diagnosis.rules.claims import blame
from pyarray._records.recording import Recording
from pyarray._records.sample import Compiled, Memory, Occasion, Request, Row, Sample

SAMPLED = [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 18, 22, 27, 33, 41, 51, 63, 78, 97]
TICKS = 10  # For each evaluation.


def entries(born, *, size=MIB, used=None, name="history", library=False, nodes=0):
    """A list with an array from each of these evaluations."""
    born = list(born)
    chosen = sorted({born[i * (len(born) - 1) // 15] for i in range(16)})
    row = Row((*root(name), ANY_ITEM), (Via.PLAIN,) * 2, (1, len(born)), len(born), site="job.py:5")
    row.buffer_bytes = 0 if nodes else size * len(born)
    row.nbytes, row.elements = size * len(born), size * len(born) // 4
    row.pending, row.pending_nodes = len(born) if nodes else 0, nodes * len(born)
    row.lives = [(n * TICKS, n, (used or n) * TICKS) for n in chosen]
    row.in_library = library
    return row


def attribute(name, via=Via.PLAIN):
    return Step(StepKind.ATTRIBUTE, name, via=via)


def pending(now, nodes, variable, *steps):
    path = (*root(variable), *steps)
    row = Row(general(path), tuple(s.via for s in path), (1,) * len(path), 1, 0, 4, 1, 1, nodes)
    row.site, row.lives = "job.py:9", [(now * TICKS, now, now * TICKS)]
    return row


def run(at, evaluations=100, ended=True):
    """`at(n)` gives the rows after `n` evaluations, and may add a dict of other facts."""

    def sample(now, occasion):
        rows = at(now) if now else []
        facts = rows.pop() if rows and isinstance(rows[-1], dict) else {}
        held, unowned = sum(g.buffer_bytes for g in rows), facts.pop("unowned", 0)
        active = held + unowned
        totals = Memory(0, held, 0, unowned, active, facts.pop("cache", 0), active, 0, 0)
        return Sample(totals, rows, occasion=occasion, ticks=now * TICKS, evaluations=now, **facts)

    samples = [sample(0, Occasion.START)]
    samples += [sample(now, Occasion.EVALUATION) for now in SAMPLED if now < evaluations]
    if ended:
        samples += [sample(evaluations, Occasion.CLOSING), sample(evaluations, Occasion.END)]
    return judge(Recording(samples))


def kinds(report):
    return [finding.kind for finding in report.findings]


@pytest.mark.parametrize("ended", [True, False])
def test_survivors_are_a_leak_even_if_the_run_was_killed(ended):
    (finding,) = run(lambda n: [entries(range(n))], ended=ended).findings
    assert (finding.kind, finding.holder, finding.site) == (
        "growing_container",
        "history[*]",
        "job.py:5",
    )
    assert finding.bytes == (100 if ended else 97) * MIB


def test_a_leak_that_began_after_the_last_sample_but_one_is_found():
    report = run(lambda n: [entries(range(80, n))] if n > 80 else [])
    assert kinds(report) == ["growing_container"]


@pytest.mark.parametrize(
    ("born", "options", "note"),
    [
        (range, {"used": 99}, "100.0 MiB and is in use"),
        (lambda n: range(min(n, 40)), {}, "40.0 MiB and levelled off"),
        (lambda n: range(max(0, n - 90), n), {}, "90.0 MiB and levelled off"),
        (lambda n: range(0, n, 10), {"library": True}, "10.0 MiB and was filled too few times"),
    ],
)
def test_growth_for_a_good_reason_is_a_note_with_its_size(born, options, note):
    report = run(lambda n: [entries(born(n), **options)])
    assert report.findings == [] and f"history[*] grew by {note}" in report.notes[0]


def test_a_holder_that_drops_less_than_it_gains_is_a_leak():
    assert kinds(run(lambda n: [entries(range(n // 3, n))])) == ["growing_container"]


def test_a_librarys_holder_that_goes_on_growing_is_a_leak():
    assert kinds(run(lambda n: [entries(range(n), library=True)])) == ["growing_container"]


@pytest.mark.parametrize(("evaluations", "found"), [(20, []), (100, ["growing_container"])])
def test_many_buffers_count_though_they_are_tiny(evaluations, found):
    assert kinds(run(lambda n: [entries(range(n), size=4)], evaluations)) == found


def test_one_missing_eval_is_one_finding_whose_fix_names_every_holder():
    step = Step(StepKind.ITEM, "'step'", via=Via.DICT)

    def at(n):
        return [
            pending(n, 50 * n, "model", attribute("weight", Via.MODULE)),
            pending(n, 9 * n, "optimizer", attribute("state"), step),
            pending(n, 2 * n, "caches", ANY_ITEM, attribute("values")),
            {"unowned": n * MIB},
        ]

    (finding,) = run(at).findings
    assert (finding.kind, finding.holder) == ("pending_graph", "model.weight")
    assert finding.bytes == pytest.approx(100 * MIB, rel=0.05)
    assert finding.fix.endswith("mx.eval(model, optimizer.state, [x.values for x in caches])")


@pytest.mark.parametrize(
    ("nodes", "found"),
    [
        (lambda n: 633, []),
        (lambda n: 5 * (n % 20), []),
        (lambda n: 5 * n if n < 100 else 0, ["pending_graph"]),
        (lambda n: 5000 * n if n < 30 else None, ["pending_graph"]),
    ],
    ids=["steady", "evaluated now and then", "evaluated at the very end", "too large to read"],
)
def test_pending_graphs(nodes, found):
    assert kinds(run(lambda n: [pending(n, nodes(n), "total")])) == found


@pytest.mark.parametrize(("size", "kind"), [(4, "pending_graph"), (MIB, "growing_container")])
def test_lazy_entries_are_a_pending_graph_only_if_evaluating_them_would_help(size, kind):
    report = run(lambda n: [entries(range(n), size=size, nodes=3), {"unowned": n * MIB}])
    assert kinds(report) == [kind] and report.findings[0].bytes >= 100 * MIB


def test_a_bounded_cache_of_lazy_entries_is_no_finding():
    def at(n):
        return [entries(range(max(0, n - 90), n), nodes=2), {"unowned": min(n, 90) * MIB}]

    assert run(at).findings == []


def test_a_large_buffer_cache_comes_first_with_the_line_that_fills_it():
    def at(n):
        asked = [("job.py:1", 9 * MIB), ("job.py:2", n << 14), ("job.py:3", n << 14)]
        requests = [Request(site, size, False) for site, size in asked]
        return [entries(range(n), size=1 << 15), {"cache": n * 4 * MIB, "requests": requests}]

    report = run(at)
    assert kinds(report) == ["buffer_cache", "growing_container"]
    assert report.findings[0].site == "job.py:2"


def test_a_buffer_cache_that_fills_with_a_few_sizes_is_no_finding():
    def at(n):
        return [{"cache": int(64 * MIB * (1 - 0.9**n)), "requests": [Request("a.py:1", n, False)]}]

    assert run(at).findings == []


@pytest.mark.parametrize(
    ("traces", "facts", "found"),
    [
        (lambda n: n, {}, ["compile_retrace"]),
        (lambda n: n, {"unowned": MIB}, ["compile_retrace"]),
        (lambda n: n, {"unowned": MIB, "lost_captures": 1}, ["compile_capture"]),
        (lambda n: int(12 * (1 - 0.9**n)), {}, []),
    ],
    ids=["retraced", "with a constant", "with lost weights", "a few shapes"],
)
def test_traces(traces, facts, found):
    def at(n):
        compiled = Compiled(
            root("encode"), "job.py:1", traces(n), 50 * traces(n), "job.py:7", False
        )
        return [{key: n * each for key, each in facts.items()} | {"compiled": [compiled]}]

    report = run(at)
    assert kinds(report) == found and all(f.site == "job.py:7" for f in report.findings)


def test_growth_that_no_rule_explains_is_said_unless_it_is_work_in_flight():
    assert kinds(run(lambda n: [{"unowned": n * MIB}])) == ["unexplained"]
    assert kinds(run(lambda n: [{"unowned": n * MIB, "in_flight": True}], ended=False)) == []


def test_a_findings_line_and_size_are_those_of_what_grows():
    def at(n):
        weights = replace(entries([0] * 8, size=64 * MIB, used=n), site="job.py:2")
        return [weights, entries(range(n), size=1 << 14)]

    (finding,) = run(at).findings
    assert (finding.site, finding.bytes) == ("job.py:5", 100 << 14)


@pytest.mark.parametrize(
    ("facts", "found", "fix"),
    [
        ({"graph_bytes": 160 * MIB, "slices": 10}, ["oversized_view"], "mx.contiguous"),
        ({"graph_bytes": 160 * MIB, "dtype": "float32"}, ["pending_graph"], "mx.eval(history)"),
        ({"graph_bytes": 160 * MIB, "slices": 10, "in_library": True}, [], ""),
        ({"graph_bytes": 20 * MIB, "slices": 10}, [], ""),
    ],
    ids=["slices", "reductions", "in a library", "not many times"],
)
def test_waste_that_has_levelled_off(facts, found, fix):
    def at(n):
        row = replace(entries(range(n, n + 10), nodes=1), **facts)
        return [row, {"unowned": facts["graph_bytes"]}]

    report = run(at)
    assert kinds(report) == found and all(fix in finding.fix for finding in report.findings)
    assert any("keeping 160.0 MiB" in note for note in report.notes) == ("in_library" in facts)


@pytest.mark.parametrize(("sizes", "found"), [(lambda n: n, 1), (lambda n: min(n, 8), 0)])
def test_a_full_buffer_cache_is_a_finding_unless_its_few_sizes_come_again(sizes, found):
    def at(n):
        return [
            {
                "cache": (min(n, 8) * 4 - 3 * (n == 51)) * MIB,
                "requests": [Request("a.py:1", sizes(n), False)],
            }
        ]

    assert kinds(run(at)) == ["buffer_cache"] * found


def test_a_new_kind_is_one_function(monkeypatch):
    def hoarding(unclaimed):
        for holder in unclaimed.leaking:
            yield blame(pa.LeakKind.UNEXPLAINED, holder, 1, "by a new rule", "stop")

    monkeypatch.setattr("pyarray._diagnosis.judge.RULES", [hoarding, *RULES])
    (finding,) = run(lambda n: [entries(range(n))]).findings
    assert (finding.detail, finding.site) == ("by a new rule", "job.py:5")
