"""Run the notebooks and save them with outputs that GitHub can show. Needs Chromium on PATH.

GitHub drops styles and scripts, so each table is kept as text and each chart as a picture.
"""

import base64
import shutil
import sys
from pathlib import Path
from typing import Any

import nbformat
import plotly.io
from nbclient import NotebookClient
from playwright.sync_api import sync_playwright

CHART = "application/vnd.plotly.v1+json"


def picture(chart: dict[str, Any]) -> str:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 900, "height": 900})
        page.set_content(plotly.io.to_html(chart, {"staticPlot": True}, validate=False))
        page.wait_for_selector(".main-svg")
        return base64.b64encode(page.locator(".js-plotly-plot").screenshot()).decode()


def save(path: Path) -> None:
    notebook = nbformat.read(path, 4)
    NotebookClient(notebook, timeout=600, record_timing=False).execute()
    for cell in notebook.cells:
        if cell.cell_type != "code":
            continue
        # Progress bars and warnings are about the machine that ran it.
        cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        for output in cell.outputs:
            if CHART in output.get("data", {}):
                output.data = {"image/png": picture(output.data[CHART])}
            elif "data" in output:
                output.data = {"text/plain": output.data["text/plain"]}
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(Path(__file__).parent.glob("*.ipynb")):
        save(Path(name))
