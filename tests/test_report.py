import json
import os
import shutil
import sys
from types import SimpleNamespace

import mlx.core as mx
import pytest
from conftest import MIB, ROOT, command, megabyte, plain_megabyte, pyarray, python
from playwright.sync_api import sync_playwright

import pyarray as pa

SAMPLES = ROOT / "tests" / "samples"
HOSTILE = "</script><b>$x$\n\x1b[31m"
SHOWN = r"</script><b>$x$\n\x1b[31m"


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "run.jsonl"
    assert pyarray("run", "-o", path, "examples/leaky_server.py", cwd=ROOT).returncode == 0
    return path


@pytest.fixture
def open_report(tmp_path):
    """Opens the report of some files. Any console error or network request fails the test."""
    names = ("chromium", "chromium-browser", "google-chrome")
    program = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, names)), None)
    if not program:
        pytest.skip("Put Chromium on PATH, or its path in $CHROMIUM.")
    problems = []

    def open_report(*files):
        result = command("report", *files, "-o", path := tmp_path / "report.html")
        assert result.returncode == 0, result.stderr
        page = browser.new_page()
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("request", lambda r: r.url == path.as_uri() or problems.append(r.url))
        page.goto(path.as_uri())
        page.wait_for_selector(".main-svg")
        return page

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        yield open_report
        browser.close()
    assert problems == []


def column(page, number):
    return page.locator(f"tbody tr:visible td:nth-child({number})").all_inner_texts()


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def test_the_report_draws_findings_then_charts_then_a_table(recording, open_report):
    page = open_report(recording)
    # The example's cache fills once and stands still, which is no finding.
    assert texts(page, ".pa-kind") == ["oversized_view", "pending_graph"]
    tops = [
        page.locator(s).first.bounding_box()["y"]
        for s in (".pa-kind", ".js-fill", ".slice", "table")
    ]
    assert tops == sorted(tops)
    assert texts(page, ".legendtext")[:3] == ["held by arrays", "owned by no array", "cache"]
    assert page.locator(".js-fill").first.bounding_box()["height"] > 100
    assert page.locator(".barlayer .point").count() == 30
    assert page.locator(".scatterlayer .point").count() == 30
    assert "summaries[*]29.0 MiB" in texts(page, ".slicetext")


def test_the_table_sorts_and_filters(recording, open_report):
    page = open_report(recording)
    holders = column(page, 1)
    assert holders[:2] == ["summaries[*]", "vocabulary.weight"]
    page.get_by_role("button", name="Holder").click()
    assert column(page, 1) == sorted(holders) != holders
    page.get_by_role("button", name="Pending operations").click()
    assert column(page, 1)[0] == "drift"
    for _ in range(2):
        page.get_by_role("button", name="Buffers").click()
    assert column(page, 2)[-3:] == ["1.0 MiB", "11.7 MiB", "29.0 MiB"]
    page.get_by_role("searchbox").fill("BIAS model")
    assert column(page, 1) == ["model.layers[*].bias"]
    assert page.locator("output").inner_text() == f"1 of {len(holders)} rows"


def test_a_diff_shows_what_grew(tmp_path, open_report):
    gone = plain_megabyte()
    pa.snapshot().save(tmp_path / "a.json")
    del gone
    grown = [plain_megabyte() for _ in range(3)]
    pa.snapshot().save(tmp_path / "b.json")
    page = open_report(tmp_path / "a.json", tmp_path / "b.json")
    assert texts(page, ".bartext") == [f"+{len(grown)}.0 MiB", "-1.0 MiB"]
    assert column(page, 1)[0].endswith("grown[*]")


def test_names_stay_text_in_the_page_the_terminal_and_the_trace(tmp_path, open_report):
    holder = SimpleNamespace(**{HOSTILE: []})
    with pa.record(path := tmp_path / "<i>.jsonl"):
        for _ in range(12):
            with pa.scope(HOSTILE) as scope:
                vars(holder)[HOSTILE].append(scope.keep(megabyte(name=HOSTILE)))
            pa.mark(HOSTILE)
    pa.snapshot().save(tmp_path / "s.json")
    for file in (tmp_path / "s.json", path):
        page = open_report(file)
        assert SHOWN in column(page, 1)[0]
        assert any(SHOWN[:15] in text for text in texts(page, ".slicetext"))
        assert page.locator("td b, h1 i, .pa-name b, tspan[style*=bold]").count() == 0
        assert SHOWN in command("show", file).stdout
    assert any(text.startswith("</script><b>") for text in texts(page, ".y2tick"))
    command("export", path, "-o", tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert {event["name"] for event in events if event["ph"] in "Xi"} == {SHOWN}


def test_a_hundred_thousand_arrays_make_a_short_table(tmp_path, open_report):
    many = [mx.array(i) for i in range(100_000)]
    pa.snapshot().save(tmp_path / "s.json")
    page = open_report(tmp_path / "s.json")
    counts = [int(text.replace(",", "")) for text in column(page, 3)]
    assert len(counts) < 600
    assert sum(counts) == pytest.approx(len(many), abs=10)


def test_a_day_of_samples_is_thinned_and_keeps_its_peak(tmp_path, open_report):
    header, first, *_ = (SAMPLES / "recording-1.jsonl").read_text().splitlines()
    sample = json.loads(first)["sample"]
    with (path := tmp_path / "day.jsonl").open("w") as file:
        print(header, file=file)
        for second in range(0, 86_400, 2):
            held = 700 * MIB if second == 12_346 else (20 + second % 7) * MIB
            sample["totals"] |= {"reachable_bytes": held, "active_bytes": held}
            span = {"duration": 0.5, "released_bytes": 1, "thread": "main"}
            for line in (
                {"sample": sample | {"seconds": second}},
                {"mark": ""},
                {"scope": "s"} | span,
            ):
                print(json.dumps({"seconds": second} | line), file=file)
    traces = open_report(path).evaluate("document.querySelector('.js-plotly-plot').data")
    assert max(len(trace["x"]) for trace in traces) < 5000
    assert max(zip(traces[0]["y"], traces[0]["x"], strict=True)) == (700, 12_346)
    assert (traces[0]["x"][0], traces[0]["x"][-1]) == (0, 86_398)


def test_export_writes_a_chrome_trace(tmp_path):
    result = pyarray("export", SAMPLES / "recording-1-scopes.jsonl", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    trace = json.loads((tmp_path / "trace.json").read_text())
    assert trace["otherData"] == {"format": "pyarray.trace", "version": 1}
    counters, scopes, marks = ([e for e in trace["traceEvents"] if e["ph"] == p] for p in "CXi")
    assert max(event["args"]["held"] for event in counters) == pytest.approx(4 * MIB, rel=0.01)
    assert [event["name"] for event in scopes] == ["inner", "request"] * 4 + ["sweep"]
    inner, outer = scopes[:2]
    assert outer["ts"] <= inner["ts"] <= inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"]
    assert (inner["args"]["released_bytes"], inner["tid"]) == (MIB, outer["tid"])
    assert [event["name"] for event in marks] == ["step 0", "step 1", "step 2", "step 3"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["export", SAMPLES / "snapshot-1.json"], "a snapshot has no timeline"),
        (["export", "missing.jsonl"], "missing.jsonl"),
        (["report", "out"], "would overwrite"),
        (["export", "out"], "would overwrite"),
        (["report", ROOT / "README.md"], "not a pyarray snapshot"),
        (["report", *[SAMPLES / "snapshot-1.json"] * 3], "an earlier and a later"),
    ],
)
def test_a_mistake_leaves_the_earlier_output_whole(tmp_path, arguments, message):
    (tmp_path / "out").write_text("earlier")
    result = pyarray(*arguments, "-o", "out", cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("out", "earlier")]


def test_plot_gives_a_figure_that_holds_no_array():
    before, kept = pa.snapshot(), []
    report = pa.find_leaks(lambda: kept.append(plain_megabyte()), steps=4, warmup=0)
    after = pa.snapshot()
    figures = [report.plot(), after.plot(), (after - before).plot()]
    kept.clear()
    assert figures[0].data[0].y == pytest.approx([0, 1, 2, 3, 4], abs=0.01)
    assert figures[1].data[0].values[0] == after.totals.active_bytes
    assert figures[2].data[0].text == ("+4.0 MiB",)
    assert (pa.snapshot() - before).totals.active_bytes < MIB


def test_a_missing_extra_is_one_line_that_says_what_to_install(tmp_path, monkeypatch):
    code = "import sys; sys.modules['plotly'] = None; import pyarray.__main__"
    result = python("-c", code, "report", SAMPLES / "snapshot-1.json", cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert 'pip install ".[plot]"' in result.stderr
    monkeypatch.setitem(sys.modules, "plotly.graph_objects", None)
    with pytest.raises(ImportError, match="pip install plotly"):
        pa.snapshot().plot()
