"""The pytest plugin. Every run of pytest loads it, so it imports MLX only for a marked test."""

from collections.abc import Generator
from typing import Any

import pytest


def pytest_configure(config: pytest.Config) -> None:
    for marker in (
        "no_array_leaks(steps=16, warmup=4, ignore=()): repeat the test; fail if MLX memory grows",
        "limit_array_memory(size, ignore=()): fail if MLX's active memory rises by more than this",
    ):
        config.addinivalue_line("markers", marker)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: Any) -> Generator[None, None, None]:
    original = item.runtest
    for name in ("limit_array_memory", "no_array_leaks"):
        if marker := item.get_closest_marker(name):
            from . import markers

            item.runtest = getattr(markers, name)(item.runtest, *marker.args, **marker.kwargs)
    try:
        yield
    finally:
        if item.runtest != original:
            del item.runtest
