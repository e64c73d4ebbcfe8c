import ast
import importlib.util

import pytest
from conftest import ROOT, run_code

PACKAGE = ROOT / "pyarray"
# Each may import from the rows before it.
LAYERS = [
    ["_base"],
    ["_native"],
    ["_cpython"],
    ["_holders"],
    ["_arrays"],
    ["_lifetime"],
    ["_inspection"],
    ["_peaks"],
    ["_diagnosis"],
    ["_config"],
    ["_budget"],
    ["_runtime", "_onnx", "_sizing"],
    ["_reporters"],
    ["_commands", "_ipython"],
]
INTERNALS = {"gc", "ctypes", "getrefcount", "f_locals", "version_info", "hexversion"}


def nodes(folder):
    return (node for file in folder.glob("*.py") for node in ast.walk(ast.parse(file.read_text())))


def with_subfolders(folder):
    return {file.parent for file in folder.rglob("*.py")}


def imported(folder):
    package = ".".join(folder.relative_to(ROOT).parts)
    for node in nodes(folder):
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


@pytest.mark.parametrize("folder", sorted(PACKAGE.glob("_[a-z]*/")), ids=lambda path: path.name)
def test_a_layer_imports_only_from_those_before_it(folder):
    (row,) = (i for i, names in enumerate(LAYERS) if folder.name in names)
    used = {
        name[1]
        for part in with_subfolders(folder)
        for name in imported(part)
        if name[0] == "pyarray"
    }
    assert used <= {folder.name, *(name for names in LAYERS[:row] for name in names)}


def test_only_two_layers_lean_on_the_interpreter():
    leaning = set()
    for folder in with_subfolders(PACKAGE):
        names = {part for name in imported(folder) for part in name}
        names |= {node.attr for node in nodes(folder) if isinstance(node, ast.Attribute)}
        if names & INTERNALS:
            leaning.add(folder.name)
    assert leaning - {"_native"} == {"_cpython"}


def test_no_module_imports_an_extra_until_it_is_used():
    code = """
        import sys, pyarray.core, pyarray.onnx, pyarray.runtime, pyarray._commands.cli
        print({"IPython", "jinja2", "plotly", "onnx", "onnxruntime", "pytest"} & set(sys.modules))
        """
    assert run_code(code).stdout == "set()\n"
