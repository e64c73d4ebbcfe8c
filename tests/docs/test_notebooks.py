import re

import nbformat
import pytest
from support.gpt2 import KV_BYTES_A_TOKEN
from support.processes import ROOT

PLOT = "application/vnd.plotly.v1+json"


def execute(notebook, folder):
    """Each code cell's source, text and rich outputs, from a real kernel."""
    from nbclient import NotebookClient

    resources = {"metadata": {"path": folder}}
    NotebookClient(notebook, timeout=600, kernel_name="python3", resources=resources).execute()
    return [
        (
            cell.source,
            "".join(o.get("text") or o.get("data", {}).get("text/plain", "") for o in cell.outputs),
            {kind: data for o in cell.outputs for kind, data in o.get("data", {}).items()},
        )
        for cell in notebook.cells
        if cell.cell_type == "code"
    ]


@pytest.fixture
def run(tmp_path):
    def run(name):
        cells = execute(nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4), tmp_path)
        return lambda start: [cell[1:] for cell in cells if cell[0].startswith(start)]

    return run


def test_the_tour_of_lifetimes(run):
    outputs = run("1-lifetimes")
    (first, rich), (last, _) = outputs("%arrays")
    assert re.findall(r"MiB .*  (\w+)", first)[:3] == ["batch", "model", "first_row"]
    assert "model.layers[0].weight" in rich["text/html"]
    assert {"batch", "_"} < set(outputs("%why")[0][0].split())
    assert outputs("del batch")[0][0] == ""
    assert "8.0 MiB released" in outputs("%release")[0][0]
    assert "2 freed, 0 skipped" in outputs("%%scope")[0][0]
    assert re.search(r"freed when scope 'cell' ended at In\[\d+\]", outputs("try:")[0][0])
    assert "4.0 MiB released" in outputs("history = ")[0][0]
    assert "1 freed, 0 skipped, 4.0 MiB released" in outputs("%sweep")[0][0]
    assert re.search(r"Active 4\.\d MiB", last)


def test_hunting_a_leak(run):
    outputs = run("2-hunting-a-leak")
    (leaky, rich), (fixed, _) = outputs("%%leaks")
    assert re.findall(r"^\w+(?=  \+)", leaky, re.MULTILINE) == ["oversized_view", "pending_graph"]
    assert "made at  In[3]:5" in leaky
    assert "mx.eval(scale)" in rich["text/html"]
    assert "No lasting growth" in fixed
    kinds = [trace["type"] for trace in outputs("report =")[0][1][PLOT]["data"]]
    assert set(kinds) == {"scatter", "treemap"}


@pytest.mark.model
def test_the_memory_of_a_language_model(run):
    outputs = run("3-language-model")
    assert re.search(r"47[45]\.\d MiB +148 arrays  model", outputs("%arrays")[0][0])
    sizes = list(map(float, re.findall(r"(\S+) MiB of cache", outputs("PIECE")[0][0])))
    assert sizes[0] == sizes[1] < sizes[2]
    per_token = re.search(r"(\S+) KiB a token", outputs("per_token")[0][0])[1]
    # A GPU rounds buffers up to pages.
    assert float(per_token) == pytest.approx(KV_BYTES_A_TOKEN / 1024, rel=0.1)
    assert f"(-{sizes[2]} MiB)" in outputs("pa.free")[0][0]


def test_peaks(run):
    outputs = run("4-peaks")
    (small, _), (huge, _) = outputs("%estimate")
    (high, rich), (low, _), (whole, _), (cut, _) = outputs("%%peak")
    assert re.search(r"rise by 25\d\.\d MiB", small) and re.search(r"rise by 12\d\.\d GiB", huge)
    assert re.search(r"Peak 25\d\.\d MiB", high) and "slice first" in rich["text/html"]
    assert re.search(r"Peak \d\.\d MiB", low) and high.split()[0] == low.split()[0]
    assert re.search(r'%budget "\d\.\d MiB" --chunk', " ".join(whole.split()))
    assert float(re.search(r"Peak (\S+) MiB", cut)[1]) <= 16
    losses = [float(text.split()[0]) for text in (whole, cut, outputs("%%budget")[0][0])]
    assert losses == pytest.approx([losses[0]] * 3)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem)
def test_a_notebook_is_saved_with_outputs_that_need_no_script(path):
    """`python notebooks/save.py` saves them so."""
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    kinds = {kind for cell in cells for output in cell.outputs for kind in output.get("data", ())}
    assert {"text/plain"} <= kinds <= {"text/plain", "image/png"}


def test_release_frees_what_a_kernels_last_traceback_holds(tmp_path):
    sources = [
        "%load_ext pyarray\nimport mlx.core as mx",
        "def f():\n    big = mx.random.normal((1024, 1024))\n    mx.eval(big)\n    1 / 0\nf()",
        "%release",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    notebook.cells[1].metadata.tags = ["raises-exception"]
    assert "1 freed, 0 skipped, 4.0 MiB released" in execute(notebook, tmp_path)[2][1]
