"""The judge, on stored recordings of each kind of growth. `record_growth.py` wrote them."""

import json

import pytest
from support import leak_cases
from support.processes import ROOT, command

import pyarray as pa

FOLDER = ROOT / "tests" / "samples" / "growth"
NAMES = sorted(path.name.removesuffix(".broken.jsonl") for path in FOLDER.glob("*.broken.jsonl"))
# Their bytes are not all MLX's buffers at one moment: host memory, and garbage since collected.
BEYOND_THE_BUFFERS = {"pending_graph", "compile_retrace", "reference_cycle"}


def report_of(file):
    return json.loads(command("show", "--json", FOLDER / file).stdout)


def marked_lines(file):
    """The sites whose source, as it was recorded, is marked as the line to cite."""
    lines = map(json.loads, (FOLDER / file).read_text().splitlines())
    calls = [call for line in lines for call in line.get("calls", ())]
    return {call["site"] for call in calls if call["source"].endswith("# here")}


def test_every_kind_is_stored():
    assert {leak_cases.CASES[name][1] for name in NAMES} == set(pa.LeakKind)


@pytest.mark.parametrize("name", NAMES)
def test_a_broken_program_has_one_finding_with_its_kind_holder_and_line(name):
    _, kind, holder = leak_cases.CASES[name]
    report = report_of(file := f"{name}.broken.jsonl")
    (finding,) = report["findings"]
    assert finding["kind"] == kind
    assert holder in finding["holder"] if holder else finding["holder"] is None
    if kind != "notebook_history":  # Its lines are in cells.
        assert finding["site"].rpartition("called from ")[2] in marked_lines(file)
    there_is = report["totals"]["active_bytes"] + report["totals"]["cache_bytes"]
    assert finding["bytes"] > 0 and (kind in BEYOND_THE_BUFFERS or finding["bytes"] <= there_is)


@pytest.mark.parametrize("name", NAMES)
def test_a_cured_program_has_none(name):
    assert report_of(f"{name}.cured.jsonl")["findings"] == []


def test_a_cache_full_of_earlier_models_is_not_also_blamed_on_changing_sizes():
    (finding,) = report_of("voices_that_are_swapped.broken.jsonl")["findings"]
    assert finding["fix"] == "call mx.clear_cache() after you drop a model"
