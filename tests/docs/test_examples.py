import json
import re
import shlex
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection

import pytest
from support.backend import ON_GPU
from support.gpt2 import KV_CACHE_BYTES, LANGUAGE_MODEL
from support.memory import MIB
from support.processes import ROOT, python, run_code

from pyarray._base.text import parse_bytes

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {
    page.name: blocks
    for page in PAGES
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


def test_the_readme_opens_with_the_quick_start():
    assert (ROOT / "examples" / "quickstart.py").read_text().endswith(BLOCKS["README.md"][0])


SHOWN = re.findall(r"^\$ (.*)\n((?:.*\n)*?)```", PAGES[0].read_text(), re.MULTILINE)
FIGURE = r"(\d[\d.]* (?:B|[KMG]iB)\b|\d\.\d+x)"


def value_of(figure):
    return float(figure[:-1]) if figure.endswith("x") else parse_bytes(figure)


@pytest.mark.parametrize(("line", "shown"), SHOWN, ids=[line for line, _ in SHOWN])
def test_the_readme_shows_what_each_command_prints(line, shown):
    program, *arguments = shlex.split(line)
    result = python(*["-m", "pyarray"] * (program == "pyarray"), *arguments, cwd=ROOT)
    printed = " ".join((result.stdout + result.stderr).split())
    for part in shown.split("...\n"):
        pieces = re.split(FIGURE, " ".join(part.split()))
        words, figures = pieces[::2], pieces[1::2]
        found = re.search(FIGURE.join(map(re.escape, words)), printed)
        assert found, f"{part}is not in:\n{printed}"
        if not ON_GPU:  # The README's figures are the CPU's.
            expected = pytest.approx(list(map(value_of, figures)), rel=0.1)
            assert list(map(value_of, found.groups())) == expected


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    links = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text())
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


@pytest.mark.model
def test_scopes_keep_a_real_models_memory_flat():
    result = python(ROOT / "examples" / "serve_llm.py", LANGUAGE_MODEL)
    assert result.returncode == 0, result.stderr
    growth, answers = zip(*re.findall(r"(\S+) MiB  (.*)", result.stdout), strict=True)
    # Metal may reuse a buffer that is a page larger.
    assert list(map(float, growth[:3])) == pytest.approx([KV_CACHE_BYTES / MIB] * 3, rel=0.1)
    assert sum(map(float, growth[3:])) < 0.5
    assert answers[:3] == answers[3:]
    assert "Paris" in answers[0]
    assert re.search(r"147.[23] MiB .* model.model.wte.weight", result.stderr)


@pytest.mark.parametrize("page", BLOCKS)
def test_the_examples_on_each_page_run(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(BLOCKS[page]))
    run_code("import runpy; runpy.run_path('page.py', run_name='__main__')", cwd=tmp_path)


def findings_of_the_chat_server(script, model):
    command = [sys.executable, "-m", "pyarray", "run", "--json", script, "--model", model]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--port", "0"], **pipes) as server:
        try:
            port = int(re.search(r"\d+", server.stdout.readline())[0])
            for user in range(60):
                with closing(HTTPConnection("127.0.0.1", port)) as connection:
                    connection.request("POST", f"/{user}", "w1 w2 w3")
                    assert b"MiB" in connection.getresponse().read()
        finally:
            server.terminate()
        report = json.loads(server.communicate()[1].splitlines()[-1])
    return [(finding["kind"], finding["holder"]) for finding in report["findings"]]


def test_the_tutorial_finds_two_leaks_and_its_diff_cures_them(language_model, tmp_path):
    script, text = ROOT / "examples" / "chat_server.py", (ROOT / "docs" / "tutorial.md").read_text()
    found = findings_of_the_chat_server(script, language_model / "model")
    assert found == re.findall(r"(\w+)  \+.*\n  held by  (\S+)", text)
    assert re.search(r"```py\n(.*?)```", text, re.DOTALL)[1] in script.read_text()
    lines = re.search(r"```diff\n(.*?)```", text, re.DOTALL)[1].splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
    (fixed := tmp_path / "fixed.py").write_text(script.read_text().replace(old, new))
    assert findings_of_the_chat_server(fixed, language_model / "model") == []
