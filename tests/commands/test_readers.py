"""Any input to a reader gives a result or one of our errors."""

import json
import os
import tracemalloc
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.memory import MIB
from support.processes import ROOT, pyarray

import pyarray as pa
from pyarray._base.text import parse_bytes
from pyarray._commands import inputs
from pyarray._diagnosis.comparison import compare
from pyarray._reporters import chrome, page

FOLDER = ROOT / "tests" / "samples"
# The last one has the keys that files of earlier releases lack, such as the steps of each path.
SAMPLES = [*sorted(FOLDER.glob("*.json*")), FOLDER / "growth" / "memoryview_headers.broken.jsonl"]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
odd = st.sampled_from([-1, 0, 2**62, -(2**62), 10**400, 1e18, 1e-300, "", "\ud800", [], {}])
values = odd | st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("readers") / "file"


def read_in_every_way(path):
    with suppress(pa.PyArrayError):
        repr(pa.Config.load(path).budget_bytes)
    with suppress(pa.PyArrayError):
        pa.load_snapshot(path)._repr_html_()
    with suppress(pa.PyArrayError):
        json.dumps(list(chrome.events("run", 1, inputs.timeline_of(str(path)))), allow_nan=False)
    with suppress(pa.PyArrayError):
        content = inputs.read(str(path))
        repr(content).encode(), repr(compare(content, content))
        context = page._context(content)
        page._render(context["template"], context).encode()


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
@seeded
@given(data=st.data())
def test_a_sample_with_values_changed(file, sample, data):
    text = sample.read_text()
    lines = list(map(json.loads, text.splitlines() if sample.suffix == ".jsonl" else [text]))
    for _ in range(data.draw(st.integers(1, 3))):
        found = list(places(lines))
        node, key = found[data.draw(st.integers(0, len(found) - 1))]
        like = {int: st.integers(-(2**62), 2**62), float: st.floats(-1e9, 1e9), str: st.text()}
        node[key] = json.loads(json.dumps(data.draw(like.get(type(node[key]), odd) | values)))
    file.write_text("\n".join(map(json.dumps, lines)))
    read_in_every_way(file)


@seeded
@given(st.sampled_from(SAMPLES), st.integers(0, 9000), st.integers(0, 9000), st.binary(max_size=20))
def test_a_sample_with_bytes_cut_or_added(file, sample, start, length, added):
    raw = sample.read_bytes()
    start %= len(raw)
    file.write_bytes(raw[:start] + added + raw[start + length :])
    read_in_every_way(file)


@seeded
@given(values | st.from_regex(r"\A\s*[\d.]{0,30} ?[kKmMgGtTiIbB]{0,4}\Z"))
def test_a_size(size):
    with suppress(pa.PyArrayError):
        assert parse_bytes(size) >= 0
        assert parse_bytes(str(size).upper()) == parse_bytes(size)


@pytest.mark.parametrize(
    "size", [10**5000, "9" * 10**6, "1" + " " * 10**6 + "!"], ids=["int", "digits", "spaces"]
)
def test_a_huge_size_is_refused(size):
    with pytest.raises(pa.PyArrayError):
        pa.budget(size)


@pytest.mark.parametrize("start", [b"", b'{"a":', b'{"format":"pyarray.recording","version":1}\n'])
@pytest.mark.parametrize("filler", [b"[", b"9", b"\0", b"\n"])
def test_a_pathological_file_takes_little_more_memory_than_its_size(file, start, filler):
    file.write_bytes(start + filler * (MIB // 4))
    tracemalloc.start()
    try:
        read_in_every_way(file)
        assert tracemalloc.get_traced_memory()[1] < 4 * MIB
    finally:
        tracemalloc.stop()


def test_a_name_that_the_terminal_cannot_encode_is_escaped(tmp_path):
    text = (ROOT / "tests/samples/recording-2-stacks-roles.jsonl").read_text()
    (path := tmp_path / "run.jsonl").write_text(text.replace("teacher", r"Zo\u00eb"))
    result = pyarray("show", path, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert result.returncode == 0 and r"Zo\xeb" in result.stdout
