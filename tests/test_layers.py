"""The package's folders depend on each other in one direction, and files are read without MLX."""

import ast
import graphlib
import importlib.util
import json
import re

import pytest
from support.processes import ROOT, command, run_code

PACKAGE = ROOT / "pyarray"
# Each may import from the rows before it.
LAYERS = [
    ["_base"],
    ["_records"],
    ["_charts"],
    ["_diagnosis"],
    ["_probe"],
    ["_model"],
    ["_cpython"],
    ["_holders"],
    ["_arrays"],
    ["_lifetime"],
    ["_inspection"],
    ["_peaks"],
    ["_recording"],
    ["_config"],
    ["_budget"],
    ["_runtime", "_onnx", "_sizing"],
    ["_reporters"],
    ["_testing", "_ipython", "_commands"],
]
PLAIN_DATA = ["_base", "_records", "_charts", "_diagnosis"]
INTERNALS = {"gc", "ctypes", "getrefcount", "f_locals", "version_info", "hexversion"}


def module_name(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


FILES = {module_name(file): file for file in PACKAGE.rglob("*.py")}


def imported(source, package):
    """The names that it imports anywhere, or has in a string, as it would for `importlib`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from re.findall(r"\bpyarray\._\w[\w.]*", node.value)
            if re.fullmatch(r"\.\.+_\w[\w.]*", node.value):
                yield importlib.util.resolve_name(node.value, package)


def imports_of(file):
    return set(imported(file.read_text(), ".".join(file.parent.relative_to(ROOT).parts)))


def imports_in(folder):
    return [
        name.split(".") for file in (PACKAGE / folder).rglob("*.py") for name in imports_of(file)
    ]


@pytest.mark.parametrize(
    "source",
    [
        "def late():\n    from pyarray._charts import style",
        "from .._charts import style",
        "importlib.import_module('pyarray._charts.style')",
        "importlib.import_module('.._charts.style', __package__)",
    ],
)
def test_every_way_to_import_is_noticed(source):
    assert "pyarray._charts.style" in imported(source, "pyarray._base")


@pytest.mark.parametrize("folder", sorted(path.name for path in PACKAGE.glob("_[a-z]*/")))
def test_a_layer_imports_only_from_those_before_it(folder):
    (row,) = (i for i, names in enumerate(LAYERS) if folder in names)
    used = {name[1] for name in imports_in(folder) if name[0] == "pyarray"}
    assert used <= {folder, *(name for names in LAYERS[:row] for name in names)}


def test_no_files_import_each_other_in_a_circle():
    def modules(file):
        names = (name if name in FILES else name.rpartition(".")[0] for name in imports_of(file))
        return {name for name in names if name in FILES} - {module_name(file)}

    graph = {name: modules(file) for name, file in FILES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


@pytest.mark.parametrize("folder", PLAIN_DATA)
def test_plain_data_needs_neither_mlx_nor_the_probe(folder):
    names = imports_in(folder)
    assert "mlx" not in {name[0] for name in names}
    assert {name[1] for name in names if name[0] == "pyarray"} <= set(PLAIN_DATA)


@pytest.mark.once
def test_files_are_read_where_neither_mlx_nor_the_probe_can_be_imported(tmp_path):
    run, snapshot = (
        ROOT / "tests/samples" / n for n in ("recording-2-stacks.jsonl", "snapshot-1.json")
    )
    commands = [
        ["show", run],
        ["show", "--follow", run],
        ["show", "--json", snapshot],
        ["diff", snapshot, run],
        ["report", run, "-o", tmp_path / "run.html"],
        ["report", snapshot, "-o", tmp_path / "snapshot.html"],
        ["export", run, "-o", tmp_path / "trace.json"],
    ]
    code = f"""
        import sys
        sys.modules["mlx"] = sys.modules["pyarray._probe"] = None
        from pyarray._commands.cli import main
        for sys.argv[1:] in {json.dumps(commands, default=str)}:
            assert main() == 0
        """
    assert run_code(code).stdout == "".join(command(*words).stdout for words in commands)


def test_only_two_layers_lean_on_the_interpreter():
    leaning = set()
    for file in FILES.values():
        names = {part for name in imports_of(file) for part in name.split(".")}
        nodes = ast.walk(ast.parse(file.read_text()))
        if INTERNALS & (names | {node.attr for node in nodes if isinstance(node, ast.Attribute)}):
            leaning.add(file.parent.name)
    assert leaning == {"_probe", "_cpython"}


def test_no_module_imports_an_extra_until_it_is_used():
    code = """
        import sys, pyarray.core, pyarray.onnx, pyarray.runtime, pyarray._commands.cli
        print({"IPython", "jinja2", "plotly", "onnx", "onnxruntime", "pytest"} & set(sys.modules))
        """
    assert run_code(code).stdout == "set()\n"
