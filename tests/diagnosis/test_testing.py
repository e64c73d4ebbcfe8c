import re

import pytest
from support.memory import plain_megabyte
from support.processes import python

from pyarray._base.text import parse_bytes
from pyarray.testing import assert_no_leaks

USERS_TESTS = """
import mlx.core as mx, pytest

KEPT = []

def block(mib):
    array = mx.arange(mib << 18)
    mx.eval(array)
    return array

@pytest.mark.no_array_leaks
def test_clean_with_a_cold_cache():
    held = [block(4) for _ in range(4)]

@pytest.mark.no_array_leaks
def test_leaks_with_a_warm_cache():
    KEPT.append(block(4))

@pytest.mark.no_array_leaks(ignore="KEPT", steps=4)
def test_meant_to_grow():
    KEPT.append(block(1))

@pytest.mark.no_array_leaks
def test_cannot_be_repeated(tmp_path):
    (tmp_path / "once").mkdir()

@pytest.mark.limit_array_memory("64 MiB")
def test_over_the_limit_for_a_moment():
    block(256)

@pytest.mark.limit_array_memory("64 mib")
def test_over_the_limit_under_an_earlier_peak():
    activations = block(128)

@pytest.mark.limit_array_memory("64 MiB")
def test_under_the_limit_beside_older_arrays():
    for _ in range(10):
        block(16)

@pytest.mark.limit_array_memory("8 MiB", ignore="KEPT")
def test_an_ignored_holder_does_not_count():
    KEPT.append(block(32))

@pytest.mark.limit_array_memory("lots")
def test_bad_size():
    pass
"""


def test_assert_no_leaks_prints_the_findings():
    history = []
    assert_no_leaks(plain_megabyte)
    with pytest.raises(AssertionError, match=r"(?s)growing_container.*history\[\*\]"):
        assert_no_leaks(lambda: history.append(plain_megabyte()), steps=4)


@pytest.mark.once
def test_the_markers(tmp_path):
    (tmp_path / "test_user.py").write_text(USERS_TESTS)
    output = python("-m", "pytest", "-v", "--strict-markers", cwd=tmp_path).stdout
    assert re.findall(r"::test_(\w+) FAILED", output) == [
        "leaks_with_a_warm_cache",
        "cannot_be_repeated",
        "over_the_limit_for_a_moment",
        "over_the_limit_under_an_earlier_peak",
        "bad_size",
    ]
    assert output.count(" PASSED") == 4
    for text in (
        "held by  test_user.KEPT[*]",
        "This was call 2",
        "rose by 256.0 MiB, over the limit of 64.0 MiB",
        "128.0 MiB  Arange int32 33554432",
        "'lots' is not a size",
    ):
        assert text in output


@pytest.mark.once
def test_a_pytest_that_uses_no_marker_never_imports_pyarray(tmp_path):
    (tmp_path / "pyarray.py").write_text("raise ImportError('this is not the installed one')")
    test = "def test_it(pytestconfig): assert pytestconfig.pluginmanager.has_plugin('pyarray')"
    (tmp_path / "test_user.py").write_text(test)
    result = python("-m", "pytest", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr


def test_sizes():
    sizes = [4096, "512mb", " 1.5 GiB", "2 KIB", 1e9]
    assert list(map(parse_bytes, sizes)) == [4096, 512 * 10**6, 3 << 29, 2048, 10**9]
