"""Whose code a file is, where links lead to it."""

import copy
import os

import pytest

from pyarray._base import sources


@pytest.fixture(autouse=True)
def forget_earlier_answers():
    cached = [each for each in vars(sources).values() if hasattr(each, "cache_clear")]
    for function in cached:
        function.cache_clear()
    yield
    for function in cached:
        function.cache_clear()


def written(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path


def linked(link, target):
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(target)
    return link


def test_the_standard_library_is_known_when_its_prefix_is_a_link(tmp_path, monkeypatch):
    """As on Homebrew's Python, whose modules are still imported from the real folder."""
    link = linked(tmp_path / "opt", os.path.dirname(copy.__file__))
    monkeypatch.setattr(sources, "_STDLIB", str(link))
    assert sources.is_plumbing(copy.__file__) and sources.cite(copy.__file__, 1) == "copy.py:1"


def test_the_standard_library_is_known_when_it_is_imported_through_a_link(tmp_path):
    """As from uv's link to the latest patch release."""
    file = str(linked(tmp_path / "python3", os.path.dirname(copy.__file__)) / "copy.py")
    assert sources.is_plumbing(file) and sources.cite(file, 1) == "copy.py:1"


@pytest.mark.parametrize(("folder", "is_standard"), [("lib", True), ("lib/site-packages", False)])
def test_a_file_that_is_a_link_to_a_cache_belongs_where_the_link_is(
    tmp_path, monkeypatch, folder, is_standard
):
    """As conda and uv install when they cannot make hard links."""
    monkeypatch.setattr(sources, "_STDLIB", str(tmp_path / "lib"))
    file = str(linked(tmp_path / folder / "engine.py", written(tmp_path / "cache/engine.py")))
    assert not sources.is_users(file) and sources.is_plumbing(file) == is_standard
    assert sources.cite(file, 1) == "engine.py:1"


def test_a_library_is_known_through_a_link_to_its_folder(tmp_path):
    file = written(tmp_path / "site-packages/engine/core.py")
    reached = str(linked(tmp_path / "deps", file.parents[1]) / "engine/core.py")
    assert not sources.is_users(reached) and sources.cite(reached, 1) == "engine/core.py:1"


def test_a_command_is_known_through_a_link(tmp_path, monkeypatch):
    script = written(tmp_path / "Cellar/bin/tool.py")
    monkeypatch.setattr(sources, "_SCRIPTS", str(linked(tmp_path / "bin", script.parent)))
    assert sources.is_command(str(script))


def test_the_users_code_stays_theirs_and_is_cited_from_the_working_folder(tmp_path, monkeypatch):
    """On a Mac, /tmp and /var are links."""
    file = written(tmp_path / "private/project/train.py")
    reached = str(linked(tmp_path / "project", file.parent) / "train.py")
    monkeypatch.chdir(file.parent)
    assert sources.is_users(reached) and sources.cite(reached, 1) == "train.py:1"
