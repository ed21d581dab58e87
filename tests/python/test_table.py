"""The table of operations: it covers the package, agrees with C++, and keeps the imports in layers."""

import ast
import graphlib
import inspect
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import eaves
from cases import CASES, Draw
from eaves import _native
from eaves._table import OPERATIONS, ops
from places import Place, type_name


def test_the_table_has_what_cpp_binds():
    assert OPERATIONS.keys() == _native.operations.keys()


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_function_passes_on_its_arguments_in_order(name, monkeypatch):
    function, calls = getattr(ops, name), []
    monkeypatch.setattr(sys.modules[function.__module__], "run", lambda *call: calls.append(call))
    parameters = list(inspect.signature(function).parameters)
    function(**{parameter: parameter for parameter in parameters})
    assert calls == [(name, *parameters)]
    operation = OPERATIONS[name]
    assert [parameter.name for parameter in operation.parameters] + ["out"] * operation.takes_out == parameters


@pytest.mark.parametrize("case", [case for case in CASES if case.function in vars(ops).values()], ids=str)
def test_a_rule_holds_for_numpy_arrays(case):
    operation = OPERATIONS[case.operation]
    bound = inspect.signature(case.function).bind(**Place("numpy", "cpu").put(case.make(Draw(torch.float16))))
    bound.apply_defaults()
    result = case.function(**bound.arguments)
    arrays = result if operation.count > 1 else [result] * operation.count
    for rule, array in zip(operation.results(SimpleNamespace(**bound.arguments)), arrays, strict=True):
        assert (rule is None) == (array is None)
        if rule is not None:
            shape = tuple(max(size) if isinstance(size, tuple) else size for size in rule.shape)
            assert (shape, str(rule.dtype)) == (array.shape, type_name(array))


def test_the_modules_import_in_no_circle():
    root = Path(eaves.__file__).parents[1]
    files = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (root / "eaves").rglob("*.py")
    }
    modules = {*files, "eaves._native"}

    def imported(node):
        """Imports inside functions count too."""
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0
            inner = [f"{node.module}.{alias.name}" for alias in node.names]
            return [name if name in modules else node.module for name in inner]
        return []

    graph = {
        module: {name for node in ast.walk(ast.parse(path.read_text("utf-8"))) for name in imported(node)}
        for module, path in files.items()
    }
    assert "eaves._torch" in graph["eaves._dispatch"]
    graphlib.TopologicalSorter(graph).prepare()  # raises on a circle, and names it
    assert not [name for name in graph["eaves._table"] if name.partition(".")[0] not in sys.stdlib_module_names]
