"""The pytest plugin, which is installed as the top-level module `_pyarray_pytest`.

Every pytest in the environment loads it, however old. So it uses only what every version of pytest
has, and imports pyarray only for a marked test.
"""

from typing import Any

import pytest


def pytest_configure(config: Any) -> None:
    for marker in (
        "no_array_leaks(steps=16, warmup=4, ignore=()): repeat the test; fail if MLX memory grows",
        "limit_array_memory(size, ignore=()): fail if MLX's active memory rises by more than this",
    ):
        config.addinivalue_line("markers", marker)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: Any) -> None:
    test = original = item.runtest
    for name in ("limit_array_memory", "no_array_leaks"):
        if marker := item.get_closest_marker(name):
            from pyarray._testing import markers

            test = getattr(markers, name)(test, *marker.args, **marker.kwargs)
    if test is not original:
        item.runtest = test
        item.addfinalizer(lambda: delattr(item, "runtest"))  # The test may be run again.
