"""What the build says when it cannot go on. `.ci/run` builds the wheel with no compiler."""

import sysconfig

import pytest
from support.processes import ROOT, run_code


@pytest.fixture
def hook():
    from pyarray._probe.build import ProbeHook

    return ProbeHook(ROOT, {}, None, None, ROOT, "wheel")


def test_zig_is_needed_only_without_a_working_compiler(hook, monkeypatch):
    for compiler, wanted in (("true", []), ("false", ["ziglang"]), ("no-such-cc", ["ziglang"])):
        monkeypatch.setenv("CC", compiler)
        assert [need.partition(">")[0] for need in hook.dependencies()] == wanted


def test_an_install_leaves_the_extension_in_the_clone_too(hook, monkeypatch, tmp_path):
    """A Python that is started in the clone imports the clone."""
    from pyarray._probe import build

    def compile_into(folder):
        (built := folder / "_probe.so").write_text("new")
        return built

    (tmp_path / "_probe.so").write_text("stale")
    monkeypatch.setattr(build, "_HERE", tmp_path)
    monkeypatch.setattr(build, "_compile", compile_into)
    hook.initialize("standard", data := {"force_include": {}})
    hook.finalize("standard", data, "")
    assert list(data["force_include"].values()) == ["pyarray/_probe/_probe.so"]
    assert (tmp_path / "_probe.so").read_text() == "new"


def test_missing_headers_name_the_package_to_install(hook, monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    with pytest.raises(SystemExit, match=r"Install python3\.\d+-dev "):
        hook.dependencies()


def test_a_free_threaded_python_is_refused_at_the_build(hook, monkeypatch):
    monkeypatch.setitem(sysconfig.get_config_vars(), "Py_GIL_DISABLED", 1)
    with pytest.raises(SystemExit, match="free-threaded"):
        hook.dependencies()


@pytest.mark.parametrize(("free", "message"), [(1, "free-threaded"), (0, "pip install")])
def test_importing_without_the_extension_says_why(free, message):
    code = f"""
        import sys, sysconfig
        sysconfig.get_config_vars()["Py_GIL_DISABLED"] = {free}
        sys.modules["pyarray._probe._probe"] = None
        try:
            from pyarray import sweep
        except ImportError as error:
            print(error)
        """
    assert message in run_code(code).stdout
