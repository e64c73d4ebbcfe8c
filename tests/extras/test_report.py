import json
import os
import shutil
import sys
from types import SimpleNamespace

import mlx.core as mx
import pytest
from support.memory import MIB, megabyte, plain_megabyte
from support.processes import ROOT, command, pyarray, python

import pyarray as pa
from pyarray._base.text import parse_bytes

SAMPLES = ROOT / "tests" / "samples"
HOSTILE = "</script><b>$x$\n\x1b[31m"
SHOWN = r"</script><b>$x$\n\x1b[31m"


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "run.jsonl"
    assert pyarray("run", "-o", path, "examples/leaky_server.py", cwd=ROOT).returncode == 0
    return path


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    names = ("chromium", "chromium-browser", "google-chrome")
    program = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, names)), None)
    if not program:
        pytest.skip("Put Chromium on PATH, or its path in $CHROMIUM.")
    with sync_playwright() as playwright:
        yield (launched := playwright.chromium.launch(executable_path=program))
        launched.close()


@pytest.fixture
def open_report(browser, tmp_path):
    """Opens the report of some files. Any console error or network request fails the test."""
    problems = []

    def open_report(*files, width=1280):
        result = command("report", *files, "-o", path := tmp_path / "report.html")
        assert result.returncode == 0, result.stderr
        page = browser.new_page(viewport={"width": width, "height": 720})
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("request", lambda r: r.url == path.as_uri() or problems.append(r.url))
        page.goto(path.as_uri())
        page.wait_for_selector(".main-svg")
        return page

    yield open_report
    for context in browser.contexts:
        context.close()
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
    assert {"summaries[*]", "vocabulary.weight", "cache"} < set(texts(page, ".legendtext"))
    assert page.locator(".barlayer .point").count() == 30
    assert page.locator(".scatterlayer .point").count() == 30
    assert "summaries[*]29.0 MiB" in texts(page, ".slicetext")


BESIDE_WEIGHTS = """
import mlx.core as mx

def ready(rows):
    array = mx.random.normal((rows, 256))
    mx.eval(array)
    return array

def load():
    return ready(64 * 1024)

def remember(history):
    history.append(ready(64))  # <b>leaks</b>

def spike(x):
    return (x @ x.T).max().item()

weights, history = load(), []
mx.clear_cache()
for step in range(24):
    remember(history)
spike(ready(4096))
"""


@pytest.fixture(scope="module")
def beside_weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    (folder / "app.py").write_text(BESIDE_WEIGHTS)
    assert pyarray("run", "-o", "run.jsonl", "app.py", cwd=folder).returncode == 0
    (folder / "app.py").unlink()  # The recording has the lines that it cites.
    return folder / "run.jsonl"


def test_a_small_leak_is_tall_beside_large_weights(beside_weights, open_report):
    page = open_report(beside_weights)
    drawn = page.evaluate("document.querySelector('.js-plotly-plot').data")
    heights = {
        (trace["yaxis"], trace["name"]): max(trace["y"]) for trace in drawn if "yaxis" in trace
    }
    assert heights["y", "weights"] == 64 and heights["y", "history[*]"] == pytest.approx(1.5)
    assert ("y3", "weights") not in heights
    assert page.locator(".subplot.xy3 .js-fill").first.bounding_box()["height"] > 100


def test_a_finding_opens_its_own_stack_with_the_source(beside_weights, open_report):
    page = open_report(beside_weights)
    assert not page.locator(".pa-call").first.is_visible()
    page.get_by_text("The whole stack").click()
    assert [text.split("\n") for text in page.locator(".pa-call").all_inner_texts()] == [
        ["app.py:21 in <module>", "remember(history)"],
        ["app.py:13 in remember", "history.append(ready(64)) # <b>leaks</b>"],
        ["app.py:5 in ready", "array = mx.random.normal((rows, 256))"],
    ]


def test_flame_graphs_split_one_line_by_its_callers(beside_weights, open_report):
    page = open_report(beside_weights)
    charts = page.evaluate("[...document.querySelectorAll('.js-plotly-plot')].map(p => p.data[0])")
    end, peak = (
        {
            text.partition(":")[0]: value / MIB
            for text, value in zip(c["hovertext"], c["values"], strict=True)
        }
        for c in charts
        if c["type"] == "icicle"
    )
    assert (end["load"], end["remember"]) == (64, 1.5)
    assert (peak["load"], peak["remember"]) == (64, 1.5)
    assert peak["spike"] == peak["modelled temporaries"] == pytest.approx(64, rel=0.1)
    assert "load app.py:10: 64.0 MiB" in texts(page, ".iciclelayer .slicetext")


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("*-*.json*")), ids=lambda path: path.name)
def test_each_stored_sample_makes_a_page_that_fits_600_pixels(sample, open_report):
    page = open_report(sample, width=600)
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 600
    assert page.locator(".iciclelayer .trace").count() == 2 * ("stacks" in sample.name)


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
    sizes = list(map(parse_bytes, column(page, 2)))
    assert sizes == sorted(sizes) and column(page, 2)[-2:] == ["11.7 MiB", "29.0 MiB"]
    page.get_by_role("searchbox").fill("BIAS model")
    assert column(page, 1) == ["model.layers[*].bias"] * 2  # From two lines.
    assert page.locator("output").inner_text() == f"2 of {len(holders)} rows"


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
    assert any(text.startswith("</script>") for text in texts(page, ".y2tick"))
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
    (line,) = (trace for trace in traces if trace.get("name") == "active")
    assert max(zip(line["y"], line["x"], strict=True)) == (700, 12_346)
    assert (line["x"][0], line["x"][-1]) == (0, 86_398)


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
    (band,) = figures[0].select_traces({"name": "kept[*]", "yaxis": "y"})
    assert band.y == pytest.approx([0, 1, 2, 3, 4], abs=0.01)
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


def test_the_page_of_a_fitted_run_draws_the_budget_and_each_steps_peak(open_report, tmp_path):
    def loss(x):
        for _ in range(40):
            x = mx.sin(x)
        return x.sum()

    mx.reset_peak_memory()
    limit, path = mx.get_active_memory() + 2 * MIB, tmp_path / "run.jsonl"
    with pa.record(path) as recording, pa.budget(limit, fit=True):
        for size in (2**12, 2**15, 2**15, 2**12):  # Only the larger ones need a plan.
            mx.eval(mx.grad(loss)(mx.arange(float(size))))
    traces = {trace.name.split()[0]: trace for trace in recording.report.plot().data if trace.name}
    peaks = list(map(parse_bytes, traces["each"].text))
    assert MIB / 2 < min(peaks[0], peaks[3]) <= max(peaks[0], peaks[3]) < MIB < min(peaks[1:3])
    assert max(traces["each"].y) <= traces["budget"].y[0] == pytest.approx(limit / MIB)
    legend = open_report(path).locator(".legendtext").all_text_contents()
    assert "each step's peak" in legend and "budget 2.0 MiB" in legend
    assert command("export", path, "-o", tmp_path / "trace.json").returncode == 0
    assert (tmp_path / "trace.json").read_text().count("Step's peak") == 4
