import collections
import gc
import inspect
import json

import leak_cases
import pytest
from conftest import python

import pyarray as pa

cases = pytest.mark.parametrize("name", leak_cases.CASES)
pytestmark = pytest.mark.filterwarnings("ignore:Attempting to work in a virtualenv")


def check(name, findings):
    build, kind, holder = leak_cases.CASES[name]
    assert [finding["kind"] for finding in findings] == [kind]
    assert holder in findings[0]["holder"] if holder else findings[0]["holder"] is None
    lines, first = inspect.getsourcelines(build)
    for number, line in enumerate(lines, first):
        if line.endswith("# here\n"):
            assert findings[0]["site"].endswith(f"leak_cases.py:{number}")


def findings_of(name, fixed):
    with leak_cases.cleanup:
        step = leak_cases.CASES[name][0](fixed)
        gc.collect()
        return pa.find_leaks(step).findings


def findings_of_run(*arguments):
    result = python(
        "-W", "ignore", "-m", "pyarray", "run", "--json", leak_cases.__file__, *arguments
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stderr)["findings"]


def test_every_kind_has_two_cases():
    counts = collections.Counter(kind for _, kind, _ in leak_cases.CASES.values())
    assert all(counts[kind] >= 2 for kind in pa.LeakKind)


@cases
def test_find_leaks_names_the_kind_the_holder_and_the_line(name):
    check(name, findings_of(name, fixed=False))


@cases
def test_find_leaks_passes_the_fix(name):
    assert findings_of(name, fixed=True) == []


@cases
def test_run_names_the_same(name):
    check(name, findings_of_run(name))


@cases
def test_run_passes_the_fix(name):
    assert findings_of_run(name, "fixed") == []
