import ast
import importlib.util

import pytest
from conftest import ROOT, run_code

PACKAGE = ROOT / "pyarray"
BELOW = {
    "_lifetime": set(),
    "_inspection": {"_lifetime"},
    "_diagnosis": {"_lifetime", "_inspection"},
    "_budget": {"_lifetime", "_inspection"},
    "_runtime": {"_lifetime", "_inspection", "_budget"},
    "_onnx": {"_lifetime"},
    "_surfaces": {"_lifetime", "_inspection", "_diagnosis", "_budget"},
}


@pytest.mark.parametrize("folder", sorted(PACKAGE.glob("_[a-z]*/")), ids=lambda path: path.name)
def test_a_layer_imports_only_from_those_before_it(folder):
    names = set()
    for node in (n for file in folder.glob("*.py") for n in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name(
                "." * node.level + (node.module or ""), f"pyarray.{folder.name}"
            )
            names.update(f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            names.update(f"{alias.name}." for alias in node.names)
    used = {name.split(".")[1] for name in names if name.startswith("pyarray.")}
    assert used - {folder.name} <= BELOW[folder.name]


def test_no_module_imports_an_extra_until_it_is_used():
    code = """
        import sys, pyarray.core, pyarray.onnx, pyarray.runtime, pyarray._commands.cli
        print({"IPython", "plotly", "onnx", "onnxruntime", "pytest"} & set(sys.modules))
        """
    assert run_code(code).stdout == "set()\n"
